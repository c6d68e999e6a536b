"""Rotating every key on every step, as H2O's rolling positions need.

The two channels that turn together are stored side by side, so that a rotation is one complex product.
"""

from typing import NamedTuple

import torch

from kvcompat.caches.feed import Feed
from kvcompat.caches.rotation import Rotary


def _channels(rotary: Rotary, like: torch.Tensor) -> torch.Tensor:
    width = 2 * len(rotary.rates)
    return torch.cat((torch.arange(width).view(2, -1).T.flatten(), torch.arange(width, like.shape[3]))).to(like.device)


def paired(x: torch.Tensor, feed: Feed) -> torch.Tensor:
    rotary = feed.rotary
    assert rotary is not None
    return x.index_select(3, feed.once("channels", x.device, lambda: _channels(rotary, x)))


def unpaired(x: torch.Tensor, rotary: Rotary) -> torch.Tensor:
    return x.index_select(3, _channels(rotary, x).argsort())


class Phases(NamedTuple):
    #: [positions, size / 2], with ones for the channels that do not turn.
    table: torch.Tensor

    @classmethod
    def of(cls, rotary: Rotary, length: int, like: torch.Tensor) -> "Phases":
        angles = torch.arange(length)[:, None] * rotary.rates
        table = torch.polar(torch.full_like(angles, rotary.amplitude), angles).to(torch.complex64)
        still = table.new_ones(length, like.shape[3] // 2 - len(rotary.rates))
        return cls(torch.cat((table, still), 1).to(like.device))

    def turn(self, x: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """`positions` is [batch, heads, tokens], or spreads to that."""
        phases = self.table.index_select(0, positions.flatten()).unflatten(0, positions.shape)
        pairs = x.float().view(torch.complex64)
        turned = phases.mul_(pairs) if phases.shape == pairs.shape else phases * pairs
        return turned.view(torch.float32).to(x.dtype)
