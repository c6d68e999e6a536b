"""Who is running the layers right now. It is kept in context variables, so threads do not meet."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from kvcompat.legacy.calls import old_call

#: The `Step` that is under way, or None.
current_step: ContextVar[Any] = ContextVar("current_step", default=None)

#: Whether stock layers are being called by their stock model, unless an old call has begun since.
hosting = ContextVar("hosting", default=False)

#: The `head_mask` that a head was given, and that the host's would not pass on to its decoder.
head_mask: ContextVar[Any] = ContextVar("head_mask", default=None)

#: Whether kvcompat is running the steps of a `generate`.
is_generating = ContextVar("is_generating", default=False)


def as_host(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run transformers' own code, whose calls need no translation even if old code is waiting for the result."""
    outer = hosting.set(True), old_call.set(None)  # `assigned` would show in the benchmark
    try:
        return function(*args, **kwargs)
    finally:
        hosting.reset(outer[0])
        old_call.reset(outer[1])
