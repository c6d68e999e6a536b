"""Tell the user's functions from the libraries'."""

import functools
import inspect
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, MethodType
from typing import Any

from kvcompat.legacy.caller import is_library


@functools.cache
def is_users_module(home: str | None) -> bool:
    package = (home or "").partition(".")[0]
    return not (is_library(home) or package == "kvcompat" or package in sys.stdlib_module_names)


def users_function(target: Any) -> FunctionType | None:
    """The user's function that a call of `target` enters first, or None if it only runs the libraries' code."""
    while target is not None:
        if type(target) is MethodType:
            target = target.__func__
        if type(target) is FunctionType:
            if is_users_module(target.__globals__.get("__name__")):  # `functools.wraps` copies `__module__`
                return target
            target = target.__dict__.get("__wrapped__")
        elif isinstance(target, (functools.partial, functools.partialmethod)):
            hooked = target.args and users_function(target.func) is None
            # accelerate's hook is a partial over the module, and looks up `_old_forward` on each call.
            target = getattr(target.args[0], "_old_forward", target.func) if hooked else target.func
        elif callable(target) and not isinstance(target, type):
            call = getattr(type(target), "forward", None) or inspect.getattr_static(type(target), "__call__")
            target = call if isinstance(call, FunctionType) else None
        else:
            break
    return None


def users_methods(owners: Iterable[Any], name: str) -> list[FunctionType | None]:
    """`users_method` for each of a model's layers, with one look at each of their classes."""
    by_class: dict[type, FunctionType | None] = {}
    found = []
    for owner in owners:
        if name in owner.__dict__:
            found.append(users_function(owner.__dict__[name]))
            continue
        if type(owner) not in by_class:
            by_class[type(owner)] = users_method(type(owner), name)
        found.append(by_class[type(owner)])
    return found


def users_method(owner: Any, name: str) -> FunctionType | None:
    return users_function(getattr(owner, name, None))


def descendants(cls: type) -> Iterator[type]:
    children: list[type] = cls.__subclasses__()
    for child in children:
        yield child
        yield from descendants(child)


def code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from code_objects(constant)


def names_in(function: FunctionType | MethodType) -> set[str]:
    """The globals, attributes, keywords and strings that a function spells out."""
    names: set[str] = set()
    for code in code_objects(function.__code__):
        constants = (item for value in code.co_consts for item in (value if isinstance(value, tuple) else (value,)))
        names.update(code.co_names, (item for item in constants if isinstance(item, str)))
    return names
