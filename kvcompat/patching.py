"""Changes that can be undone: to transformers for the whole process, and to a context variable for a block."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from types import FunctionType, MethodType
from typing import Any, TypeVar

from kvcompat.dating.origin import descendants

_ABSENT = object()


class Journal:
    def __init__(self) -> None:
        self._undo: list[Callable[[], None]] = []
        self._successors: dict[Any, Any] = {}
        #: For each class, the names that it did not have before.
        self._new_names: dict[type, list[str]] = {}

    def on_undo(self, action: Callable[[], None]) -> None:
        self._undo.append(action)

    def set(self, owner: Any, name: str, value: Any) -> None:
        previous = vars(owner).get(name, _ABSENT)
        if isinstance(owner, type) and not any(name in vars(base) for base in owner.__mro__):
            self._unlist(owner, name)
        if hasattr(type(value), "__set_name__"):
            value.__set_name__(owner, name)
        assign = type.__setattr__ if isinstance(owner, type) else setattr  # a metaclass may wrap what it is given
        assign(owner, name, value)

        def undo() -> None:
            if vars(owner).get(name) is not value:
                return  # other code has replaced ours since, and its change is not ours to drop
            if previous is _ABSENT:
                delattr(owner, name)
            else:
                assign(owner, name, previous)

        self.on_undo(undo)

    def set_item(self, mapping: dict[str, Any], key: str, value: Any) -> None:
        previous, mapping[key] = mapping.get(key, _ABSENT), value
        self.on_undo(lambda: mapping.__delitem__(key) if previous is _ABSENT else mapping.__setitem__(key, previous))

    def _unlist(self, owner: Any, name: str) -> None:
        """Code that reads all that `dir` lists of an object must not meet names that answer only some callers."""
        if owner not in self._new_names:
            added, own = self._new_names.setdefault(owner, []), vars(owner).get("__dir__")

            def __dir__(instance: Any) -> list[str]:
                listed = own(instance) if own else super(owner, instance).__dir__()
                stores = vars(instance), *(vars(instance).get(it, ()) for it in ("_modules", "_buffers", "_parameters"))
                return [it for it in listed if it not in added or any(it in store for store in stores)]

            self.set(owner, "__dir__", __dir__)
        self._new_names[owner].append(name)

    def add(self, owner: Any, name: str, value: Any) -> None:
        """Restore a name, unless the host still has it."""
        if not hasattr(owner, name):
            self.set(owner, name, value)

    def wrap(self, owner: Any, name: str, make: Callable[[Any], Callable[..., Any]]) -> None:
        """Replace a function or any kind of method by `make(original)`, under its name and signature."""
        found = inspect.getattr_static(owner, name)
        original = found.__func__ if isinstance(found, classmethod | staticmethod) else found
        self.replace(owner, name, functools.wraps(original)(make(original)))

    def replace(self, owner: Any, name: str, function: Callable[..., Any]) -> None:
        """Set it as the same kind of method, and as the `successor` of the one that is there."""
        found = inspect.getattr_static(owner, name)
        is_held = isinstance(found, classmethod | staticmethod)
        self._successors[found.__func__ if is_held else found] = function
        self.set(owner, name, type(found)(function) if is_held else function)

    def for_each_subclass(self, base: Any, visit: Callable[[Any], None]) -> None:
        """Those that there are, and each new one until `uninstall`."""
        own = vars(base).get("__init_subclass__")

        def __init_subclass__(cls: Any, **kwargs: Any) -> None:
            (own.__get__(None, cls) if own else super(base, cls).__init_subclass__)(**kwargs)
            visit(cls)

        self.set(base, "__init_subclass__", classmethod(__init_subclass__))
        for cls in dict.fromkeys(descendants(base)):
            visit(cls)

    def successor(self, value: Any) -> Any:
        """What replaced a function or bound method that was taken from transformers before it was wrapped, or None."""
        if isinstance(value, MethodType):
            function = self.successor(value.__func__)
            return function and MethodType(function, value.__self__)
        function = self._successors.get(value) if isinstance(value, FunctionType) else None
        return function and (self.successor(function) or function)

    def is_wrapper(self, value: Any) -> bool:
        return any(value is wrapper for wrapper in self._successors.values())

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()
        self._successors.clear()
        self._new_names.clear()


journal = Journal()

Value = TypeVar("Value")


@contextmanager
def assigned(variable: ContextVar[Value], value: Value) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@dataclass
class Process:
    is_installed: bool = False
    #: Whether every model counts as patched, as under `kvcompat run`.
    patches_all: bool = False


process = Process()
