"""The tokens of one call of a model, and what its layers can share about them."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, TypeVar

import torch

from kvcompat.eviction.rotation import Rotary, Rotation

Shared = TypeVar("Shared")


@dataclass
class Feed:
    """Its tensors are on the CPU."""

    #: How many tokens each row has been fed before. Padding is never counted, or stored.
    counts: list[int]
    #: [batch or 1, new]
    positions: torch.Tensor
    #: [batch, new], or None if none of the new tokens is padding.
    is_real: torch.Tensor | None = None
    rotary: Rotary | None = None
    _shared: dict[Hashable, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.new, self.fewest, self.most = self.positions.shape[1], min(self.counts), max(self.counts)

    def once(self, name: Hashable, device: torch.device, build: Callable[[], Shared]) -> Shared:
        """Built by the first layer on each device, for the rest."""
        if (name, device) not in self._shared:
            self._shared[name, device] = build()
        return self._shared[name, device]

    def per_row(self, name: str, device: torch.device, rule: Callable[[int], int]) -> torch.Tensor:
        """A function of each row's count, as [batch, 1, 1]."""
        return self.once(name, device, lambda: torch.tensor(list(map(rule, self.counts)), device=device).view(-1, 1, 1))

    def unused(self, width: int, device: torch.device) -> torch.Tensor | None:
        """Which of the first `width` slots are still empty after a step, in rows that are shorter than others."""
        if self.fewest + 1 >= width:
            return None
        last = self.per_row("count", device, int)[..., None]
        return self.once("unused", device, lambda: torch.arange(width, device=device) > last)

    def turn(self, device: torch.device) -> Rotation:
        rotary = self.rotary
        assert rotary is not None
        return self.once("turn", device, lambda: rotary.to(self.positions, device))

    def parts(self, steps_from: int) -> list[tuple[slice, Any, "Feed"]]:
        """The rows, columns and feed of parts that have no padding.

        A part's rows have equal counts, or else one new token each and counts of at least `steps_from`.
        """
        is_real = torch.ones(len(self.counts), self.new, dtype=torch.bool) if self.is_real is None else self.is_real
        counts = [min(count, steps_from) for count in self.counts] if self.new == 1 else self.counts
        parts, start = [], 0
        for (_, pattern), alike in groupby(zip(counts, is_real.tolist(), strict=True)):
            rows = slice(start, start := start + len(list(alike)))
            if any(pattern):
                columns = slice(None) if all(pattern) else torch.tensor(pattern).nonzero()[:, 0]
                positions = (self.positions[rows] if len(self.positions) > 1 else self.positions)[:, columns]
                parts.append((rows, columns, Feed(self.counts[rows], positions, rotary=self.rotary)))
        return parts
