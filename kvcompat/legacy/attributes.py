"""Attributes that modules once set in `__init__`, computed when old code asks for them."""

from collections.abc import Callable
from types import FrameType
from typing import Any

from kvcompat.dating.callers import accessing_frame, home, is_users_frame
from kvcompat.dating.dates import Date
from kvcompat.dating.origin import is_library
from kvcompat.dating.probes import is_probe
from kvcompat.history.releases import NEVER, Release
from kvcompat.host.compiler import is_compiling
from kvcompat.host.modules import member_of
from kvcompat.legacy.calls import date_asking, is_current_probe, old_call
from kvcompat.patching import journal


def absent(owner: Any, name: str) -> AttributeError:
    return AttributeError(f"{owner.__name__!r} object has no attribute {name!r}")


def for_class(descriptor: Any, owner: Any, name: str) -> Any:
    """What a class gives for a member that only instances have. `dir` lists it, so a plain read must not fail."""
    if not is_compiling() and is_users_frame(frame := accessing_frame()) and not is_probe(frame):
        return descriptor
    raise absent(owner, name)


def is_hidden(frame: FrameType, cache: Any = None) -> bool:
    """Whether a restored attribute is to seem absent to this frame."""
    return is_library(home(frame)) or is_current_probe(frame, cache)


class _Revived:
    """A class's member that the host has dropped. Current code that probes for it does not find it."""

    def __init__(self, name: str, member: Any) -> None:
        self.name, self.member, self.bind = name, member, getattr(member, "__get__", None)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if not is_compiling() and is_current_probe(accessing_frame(), instance):
            raise absent(owner, self.name)
        return self.bind(instance, owner) if self.bind else self.member


class _RevivedProperty(_Revived):
    def __set__(self, instance: Any, value: Any) -> None:
        self.member.__set__(instance, value)


def revive(owner: Any, name: str, member: Any, replaces: bool = False) -> None:
    """Give a class a member back. If the host still has one of that name, it stays unless this `replaces` it."""
    if hasattr(owner, name):
        if replaces:
            journal.set(owner, name, member)
    elif isinstance(member, Restored):
        journal.set(owner, name, member)
    else:
        journal.set(owner, name, (_RevivedProperty if isinstance(member, property) else _Revived)(name, member))


class ForUsers:
    """A member of a class and its instances that only the user's code sees. transformers would act on it."""

    def __init__(self, compute: Callable[[Any, Date], Any]) -> None:
        self.compute = compute

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if is_compiling() or not is_users_frame(frame := accessing_frame()) or is_current_probe(frame):
            raise absent(owner, self.name)
        return self.compute(owner, date_asking(frame))


class Restored:
    """A fallback for a module's attribute. torch and transformers do not see it, so old code can still set it."""

    def __init__(self, compute: Callable[[Any], Any], *, in_old_calls_only: bool = False) -> None:
        self.compute, self.in_old_calls_only = compute, in_old_calls_only

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, module: Any, owner: type | None = None) -> Any:
        if module is None:
            return self
        if (held := member_of(module, self.name)) is not None:
            return held
        if (self.in_old_calls_only and old_call.get() is None) or is_hidden(accessing_frame()):
            raise AttributeError(self.name)  # hands over to Module.__getattr__
        return self.compute(module)


class Changed:
    """A module's attribute that still exists, but that old attention knows in another form."""

    def __init__(
        self, convert: Callable[[Any, Any], Any], missing: Callable[[Any], Any] | None = None, last: Release = NEVER
    ) -> None:
        self.convert, self.missing, self.last = convert, missing, last

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, module: Any, owner: type | None = None) -> Any:
        if module is None:
            return self
        value = member_of(module, self.name)
        if value is None:
            if self.missing is None or is_hidden(accessing_frame()):
                raise AttributeError(self.name)
            return self.missing(module)
        call = old_call.get() if self.name in vars(module) and not is_compiling() else None
        return self.convert(module, value) if call and call.release <= self.last else value

    def __set__(self, module: Any, value: Any) -> None:
        vars(module)[self.name] = value

    def __delete__(self, module: Any) -> None:
        del vars(module)[self.name]
