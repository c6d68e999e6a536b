"""What iterating over a cache gives for a layer: a pair up to 4.57, and three items since."""

import sys
from collections.abc import Callable, Iterator
from typing import Any

from kvcompat.dating.bytecode import needs_tensors, unpacks
from kvcompat.dating.callers import is_outside
from kvcompat.host.cache import SlidError, halves, has_slid


class Entry(tuple[Any, ...]):
    """A layer's tensors in the form of its reader's date. A use that would fail on that form gets the other."""

    short: Callable[[], tuple[Any, ...]]
    long: tuple[Any, ...]

    def __iter__(self) -> Iterator[Any]:
        frame, size = sys._getframe(1), 2 * len(self.long) // 3
        if unpacks(frame, len(self.long)):
            return iter(self.long)
        if unpacks(frame, size) or len(self) == size:
            return iter(self.short())
        return self._one_by_one()

    def _one_by_one(self) -> Iterator[Any]:
        is_short = (
            is_outside(frame := sys._getframe(1)) and any(it is None for it in self.long) and needs_tensors(frame)
        )
        yield from self.short() if is_short else self.long

    def __getitem__(self, index: Any) -> Any:
        is_beyond = isinstance(index, int) and index >= len(self)
        return self.long[index] if is_beyond else super().__getitem__(index)

    def __reduce__(self) -> Any:
        return tuple, (self[:],)


def entry_of(cache: Any, index: int, long: tuple[Any, ...], is_old: bool) -> Entry:
    has_slid_at = [has_slid(half.layers[index]) for half in halves(cache) if index < len(half.layers)]

    def short() -> tuple[Any, ...]:
        if any(has_slid_at):
            raise SlidError  # pairs would pass for the whole history
        return tuple(item for place, item in enumerate(long) if place % 3 < 2 and item is not None)

    entry = Entry(short() if is_old and not any(has_slid_at) else long)
    entry.short, entry.long = short, long
    return entry
