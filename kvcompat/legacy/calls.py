"""The call of old code that is under way, which decides what restored attributes and functions mean."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch

from kvcompat.history.releases import Release


class OldCall(NamedTuple):
    """A call of old code that is under way."""

    release: Release
    device: torch.device
    #: For results that the layers of one step can share.
    memo: dict[Any, Any]
    #: What `model.to(dtype)` has rounded the rotary frequencies to. Loading in that dtype leaves them float32.
    frequency_dtype: torch.dtype = torch.float32


old_call: ContextVar[OldCall | None] = ContextVar("old_call", default=None)


def speak(context: OldCall, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run old code. Every layer does on every step, where `assigned` would show in the benchmark."""
    token = old_call.set(context)
    try:
        return function(*args, **kwargs)
    finally:
        old_call.reset(token)
