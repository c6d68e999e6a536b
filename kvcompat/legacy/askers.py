"""What the code that asks for an old member, or for one that has changed its meaning, expects."""

from dataclasses import replace
from types import FrameType
from typing import Any

from kvcompat.caches.pairs import WRITTEN_FOR
from kvcompat.dating.callers import is_outside
from kvcompat.dating.dates import CURRENT, Date
from kvcompat.dating.probes import is_probe
from kvcompat.dating.register import date_of_frame
from kvcompat.host.version import RELEASE
from kvcompat.legacy.calls import old_call


def date_asking(frame: FrameType, cache: Any = None) -> Date:
    """Inside a forward whose convention is old, that convention settles what the module's date leaves open."""
    if not is_outside(frame):
        return CURRENT
    date, call = date_of_frame(frame, getattr(cache, "__dict__", {}).get(WRITTEN_FOR)), old_call.get()
    if call is None or date.release or not date.first <= call.release < RELEASE:
        return date
    release = date.clamp(call.release)
    return replace(date, first=release, last=release, is_old=True)


def is_current_probe(frame: FrameType, cache: Any = None) -> bool:
    """Code that asks whether a removed member is there must go on to its branch for the host."""
    return is_outside(frame) and is_probe(frame) and not date_asking(frame, cache).is_old
