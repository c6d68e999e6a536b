"""The call of old code that is under way, and the date of the code that asks for an old member."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import replace
from types import FrameType
from typing import Any, NamedTuple

import torch

from kvcompat.caches.pairs import WRITTEN_FOR
from kvcompat.dating.callers import is_users_frame
from kvcompat.dating.dates import CURRENT, Date
from kvcompat.dating.probes import is_probe
from kvcompat.dating.register import date_of_frame
from kvcompat.history.releases import Release
from kvcompat.host.version import RELEASE


class OldCall(NamedTuple):
    """A call of old code that is under way."""

    release: Release
    device: torch.device
    #: For results that the layers of one step can share.
    memo: dict[Any, Any]
    #: What `model.to(dtype)` has rounded the rotary frequencies to. Loading in that dtype leaves them float32.
    frequency_dtype: torch.dtype = torch.float32
    #: How far the positions may go, if that is known without reading them: the tokens seen, with the new ones.
    reach: int = 0
    #: Whether the caller gave none, so that the bridge has counted them itself.
    has_counted_positions: bool = False


old_call: ContextVar[OldCall | None] = ContextVar("old_call", default=None)


def call_in(context: OldCall, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run old code. Every layer does on every step, where `assigned` would show in the benchmark."""
    token = old_call.set(context)
    try:
        return function(*args, **kwargs)
    finally:
        old_call.reset(token)


def date_asking(frame: FrameType, cache: Any = None) -> Date:
    """Inside a forward whose convention is old, that convention settles what the module's date leaves open."""
    if not is_users_frame(frame):
        return CURRENT
    date, call = date_of_frame(frame, getattr(cache, "__dict__", {}).get(WRITTEN_FOR)), old_call.get()
    if call is None or date.release or not date.first <= call.release < RELEASE:
        return date
    release = date.clamp(call.release)
    return replace(date, first=release, last=release, is_old=True)


def is_current_probe(frame: FrameType, cache: Any = None) -> bool:
    """Code that asks whether a removed member is there must go on to its branch for the host."""
    return is_users_frame(frame) and is_probe(frame) and not date_asking(frame, cache).is_old
