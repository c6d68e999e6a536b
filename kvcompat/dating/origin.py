"""Tell the user's functions from the libraries'."""

import functools
import inspect
import os
import sys
from collections.abc import Iterable, Iterator
from types import FunctionType, MethodType
from typing import Any

_LIBRARIES = ("transformers", "torch", "accelerate", "huggingface_hub", "kernels")
_HEAP_TYPE = 1 << 9


def is_library(module_name: str | None) -> bool:
    return (module_name or "").partition(".")[0] in _LIBRARIES


@functools.cache
def is_users_module(home: str | None) -> bool:
    package = (home or "").partition(".")[0]
    if package in sys.stdlib_module_names:  # a project's own `code` package hides Python's
        file = getattr(sys.modules.get(home or ""), "__file__", None)
        return file is not None and not file.startswith(os.path.dirname(os.__file__))
    return not (is_library(home) or package == "kvcompat")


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
            target = call if isinstance(call, FunctionType) else getattr(target, "__wrapped__", None)  # as of `cache`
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


def is_users_class(cls: type) -> bool:
    # A class that `exec` made in a bare namespace claims to be a built-in, but unlike those it can be changed.
    return is_users_module(cls.__module__) or (cls.__module__ == "builtins" and bool(cls.__flags__ & _HEAP_TYPE))


def users_classes(cls: type) -> list[type]:
    """The user's classes in this one's ancestry."""
    return list(filter(is_users_class, cls.__mro__))


def defines(cls: type, name: str) -> bool:
    """Whether it is the user's code that gives the class this member."""
    return next((is_users_class(base) for base in cls.__mro__ if name in vars(base)), False)
