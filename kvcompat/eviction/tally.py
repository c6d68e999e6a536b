"""How many tokens each row of a cache has had. Python knows, and so does the device, for a compiled step."""

import sys
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, NamedTuple

import torch


@dataclass(frozen=True)
class Tally:
    #: How many columns have been fed, padding included.
    seen: int = 0
    #: For each row, the columns that were padding.
    gaps: tuple[tuple[int, ...], ...] = ()
    #: For each row, the most tokens that it has had. That is more than it has now after a crop.
    peaks: tuple[int, ...] = ()
    #: Before this column, only the number of gaps is sure.
    exact_from: int = 0

    @property
    def counts(self) -> list[int]:
        """Without padding."""
        return [self.seen - len(row) for row in self.gaps]

    def after(self, new: int, padding: Sequence[list[int]]) -> "Tally":
        """`padding` has the places of each row's, among the new columns."""
        seen, rows = self.seen + new, zip(self.gaps or [()] * len(padding), padding, strict=True)
        gaps = tuple([(*old, *(self.seen + place for place in added)) if added else old for old, added in rows])
        peaks = zip(self.peaks or [0] * len(gaps), gaps, strict=True)
        return Tally(seen, gaps, tuple([max(peak, seen - len(row)) for peak, row in peaks]), self.exact_from)

    def cropped(self, length: int, budget: int) -> "Tally":
        gaps = tuple(row[: bisect_left(row, length)] for row in self.gaps)
        peaks = (peak if peak > budget else length - len(row) for peak, row in zip(self.peaks, gaps, strict=True))
        return Tally(length, gaps, tuple(peaks), self.exact_from)

    def with_rows(self, rows: list[int]) -> "Tally":
        return replace(self, gaps=tuple(self.gaps[row] for row in rows), peaks=tuple(self.peaks[row] for row in rows))


class Feed(NamedTuple):
    """The tokens of one call of a model. Padding is never counted, or stored."""

    new: int
    #: How many tokens each row has had before, as [batch, 1].
    before: torch.Tensor
    #: [batch, new], or None if none of the new tokens is padding.
    is_real: torch.Tensor | None
    #: The same two in Python, the second as places of padding. A compiled step knows neither, nor any bounds.
    counts: Sequence[int] = ()
    padding: Sequence[list[int]] = ()
    fewest: int = 0
    most: int = sys.maxsize // 2

    @property
    def places(self) -> torch.Tensor:
        """How many tokens precede each new one in its row, as [batch or 1, new]."""
        if self.is_real is not None:
            return (self.before + self.is_real.cumsum(1) - 1).clamp_(min=0)
        before = self.before[:1] if self.fewest == self.most else self.before
        return before + torch.arange(self.new, device=before.device)

    @property
    def longest(self) -> int:
        """How many tokens the longest row will have."""
        return max(count + self.new - len(padding) for count, padding in zip(self.counts, self.padding, strict=True))

    def parts(self) -> Iterator[tuple[slice, Any, int]]:
        """The rows, columns and count of each part that has equal counts and no padding."""
        start = 0
        for (count, padding), alike in groupby(zip(self.counts, self.padding, strict=True)):
            rows = slice(start, start := start + len(list(alike)))
            if columns := sorted({*range(self.new)} - {*padding}):
                is_unbroken = columns[-1] + 1 - columns[0] == len(columns)
                yield rows, slice(columns[0], columns[-1] + 1) if is_unbroken else columns, count


class Counter:
    """A compiled step counts on the device alone, and Python catches up when it is next asked."""

    def __init__(self, tally: Tally, device: torch.device) -> None:
        self._tally, self._is_behind = tally, False
        with torch.inference_mode(False):
            self.counts = torch.tensor(tally.counts, device=device, dtype=torch.long)[:, None].clone()
            self.compiled_steps = torch.zeros((), device=device, dtype=torch.long)

    @property
    def tally(self) -> Tally:
        if self._is_behind:
            steps, counts = int(self.compiled_steps), zip(self._tally.counts, self.counts.tolist(), strict=True)
            padding = [list(range(old + steps - now)) for old, (now,) in counts]
            tally = self._tally.after(steps, padding)
            is_sure = all(len(row) in (0, steps) for row in padding)
            self._tally, self._is_behind = tally if is_sure else replace(tally, exact_from=tally.seen), False
            self.compiled_steps.zero_()
        return self._tally

    def advance(self, feed: Feed) -> None:
        if not feed.padding:
            self._is_behind = True
            self.compiled_steps.add_(1)
        else:
            self._tally = self.tally.after(feed.new, feed.padding)
        self.counts.add_(feed.new if feed.is_real is None else feed.is_real.sum(1, keepdim=True))
