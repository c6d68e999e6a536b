"""Wrap a method of a class that may be a layer."""

import functools
from collections.abc import Callable
from typing import Any

from kvcompat.host.version import checkpoints_itself
from kvcompat.patching import journal


def wrap_method(cls: Any, name: str, make: Callable[[Any], Callable[..., Any]]) -> None:
    """`journal.wrap`, except that a layer which checkpoints in its outermost forward gets that anew, around ours."""
    outermost = getattr(cls, name)
    if not checkpoints_itself(outermost):
        journal.wrap(cls, name, make)
        return
    cls.forward = functools.wraps(outermost.__wrapped__)(make(outermost.__wrapped__))
    cls.__init_subclass__()
    renewed, cls.forward = cls.forward, outermost
    journal.replace(cls, name, renewed)
