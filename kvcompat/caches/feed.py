"""The tokens of one call of a model, and what its layers can share about them."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import torch

from kvcompat.caches.rotation import Rotary, Turn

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

    def turn(self, device: torch.device) -> Turn:
        rotary = self.rotary
        assert rotary is not None
        return self.once("turn", device, lambda: rotary.to(self.positions, device))

    @cached_property
    def even_parts(self) -> list[tuple[slice, Any, "Feed"]]:
        """The rows, columns and feed of each part that has no padding, and one count."""
        if self.is_real is None and self.fewest == self.most:
            return [(slice(None), slice(None), self)]
        parts = []
        for row, positions in enumerate(self.positions.expand(len(self.counts), -1)):
            columns = slice(None) if self.is_real is None else self.is_real[row].nonzero()[:, 0]
            if len(positions := positions[columns]):
                part = Feed([self.counts[row]], positions[None], rotary=self.rotary)
                parts.append((slice(row, row + 1), columns, part))
        return parts
