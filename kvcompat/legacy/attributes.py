"""Attributes that modules once set in `__init__`, computed when old code asks for them."""

from collections.abc import Callable
from typing import Any

from kvcompat.host.compiler import is_compiling
from kvcompat.introspection.callers import called_by_host
from kvcompat.legacy.calls import old_call
from kvcompat.release import NEVER, Release

KEPT = "_kvcompat_kept"


def kept(module: Any) -> dict[str, Any]:
    """A module's private store. What it holds is in neither `state_dict()` nor `modules()`."""
    return vars(module).setdefault(KEPT, {})


def own(module: Any, name: str) -> Any:
    """What the module itself holds under this name, or None."""
    for store in (vars(module), module._modules, module._buffers, module._parameters):
        if name in store:
            return store[name]
    return None


def absent(owner: Any, name: str) -> AttributeError:
    return AttributeError(f"{owner.__name__!r} object has no attribute {name!r}")


class Restored:
    """A fallback for a module's attribute. torch and transformers do not see it, so old code can still set it."""

    def __init__(self, compute: Callable[[Any], Any], *, in_old_calls_only: bool = False) -> None:
        self.compute, self.in_old_calls_only = compute, in_old_calls_only

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, module: Any, owner: type | None = None) -> Any:
        if module is None:
            return self
        if (held := own(module, self.name)) is not None:
            return held
        if (self.in_old_calls_only and old_call.get() is None) or called_by_host():
            raise AttributeError(self.name)  # hands over to Module.__getattr__
        return self.compute(module)


class Changed:
    """A module's attribute that still exists, but that old attention knows in another form."""

    def __init__(
        self, convert: Callable[[Any, Any], Any], missing: Callable[[Any], Any] | None = None, until: Release = NEVER
    ) -> None:
        self.convert, self.missing, self.until = convert, missing, until

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, module: Any, owner: type | None = None) -> Any:
        if module is None:
            return self
        value = own(module, self.name)
        if value is None:
            if self.missing is None or called_by_host():
                raise AttributeError(self.name)
            return self.missing(module)
        call = old_call.get() if self.name in vars(module) and not is_compiling() else None
        return self.convert(module, value) if call and call.release < self.until else value

    def __set__(self, module: Any, value: Any) -> None:
        vars(module)[self.name] = value

    def __delete__(self, module: Any) -> None:
        del vars(module)[self.name]
