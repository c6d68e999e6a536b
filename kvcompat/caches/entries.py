"""What iterating over a cache gives for a layer: a pair up to 4.57, and three items since."""

import sys
from collections.abc import Iterator, Sequence
from typing import Any

from kvcompat.dating.bytecode import needs_tensors, unpacks
from kvcompat.dating.callers import is_users_frame
from kvcompat.host.cache import SlidError


class Entry(tuple[Any, ...]):
    """A layer's tensors in the form of its reader's date. A use that would fail on that form gets the other."""

    _long: tuple[Any, ...] | None = None

    @property
    def long(self) -> tuple[Any, ...]:
        return self._long or self[:]

    def __iter__(self) -> Iterator[Any]:
        frame, long = sys._getframe(1), self.long
        if unpacks(frame, len(long)):
            return iter(long)
        if self._long or unpacks(frame, 2 * len(long) // 3):
            return iter(shortened(long))
        return self._one_by_one()

    def _one_by_one(self) -> Iterator[Any]:
        is_short = (
            is_users_frame(frame := sys._getframe(1)) and any(it is None for it in self.long) and needs_tensors(frame)
        )
        yield from shortened(self.long) if is_short else self.long

    def __getitem__(self, index: Any) -> Any:
        is_beyond = isinstance(index, int) and index >= len(self)
        return self.long[index] if is_beyond else super().__getitem__(index)

    def __reduce__(self) -> Any:
        return tuple, (self[:],)


def entry_of(long: tuple[Any, ...], is_old: bool) -> Entry:
    if not is_old or _may_have_slid(long):
        return Entry(long)
    entry = Entry(shortened(long))
    entry._long = long
    return entry


def shortened(slot: Any) -> Any:
    """Without the windows, if this is a layer as the host's iteration gives it. Any other slot stays as it is."""
    items = slot[:] if isinstance(slot, tuple | list) and len(slot) in (3, 6) else ()
    if not items or not all(window is None or getattr(window, "ndim", 1) == 0 for window in items[2::3]):
        return slot
    if _may_have_slid(items):
        raise SlidError  # a pair would pass for the whole history
    return tuple(item for place, item in enumerate(items) if place % 3 < 2 and item is not None)


def _may_have_slid(long: Sequence[Any]) -> bool:
    keys, _, window = long[:3]
    return keys is not None and window is not None and keys.ndim > 1 and keys.shape[-2] >= window - 1
