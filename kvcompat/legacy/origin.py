"""Tell the user's functions from the libraries'."""

import functools
import inspect
import sys
from types import FunctionType, MethodType
from typing import Any

from kvcompat.legacy.caller import is_library


def is_users(function: FunctionType) -> bool:
    """Goes by where the code was written, since `functools.wraps` copies `__module__`."""
    home = function.__globals__.get("__name__") or ""
    package = home.partition(".")[0]
    return not (is_library(home) or package == "kvcompat" or package in sys.stdlib_module_names)


def users_function(target: Any) -> FunctionType | None:
    """The user's function that a call of `target` enters first, or None if it only runs the libraries' code."""
    while True:
        if isinstance(target, MethodType):
            target = target.__func__
        elif isinstance(target, FunctionType):
            if is_users(target):
                return target
            target = getattr(target, "__wrapped__", None)
        elif isinstance(target, functools.partial | functools.partialmethod):
            hooked = target.args and users_function(target.func) is None
            # accelerate's hook is a partial over the module, and looks up `_old_forward` on each call.
            target = getattr(target.args[0], "_old_forward", target.func) if hooked else target.func
        elif callable(target) and not isinstance(target, type):
            call = getattr(type(target), "forward", None) or inspect.getattr_static(type(target), "__call__")
            target = call if isinstance(call, FunctionType) else None
        else:
            return None


def users_method(owner: Any, name: str) -> FunctionType | None:
    return users_function(getattr(owner, name, None))
