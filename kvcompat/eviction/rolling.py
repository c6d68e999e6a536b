"""Rotating every key on every step, as H2O's rolling positions need.

The two channels that turn together are stored side by side, so that a rotation is one complex product.
"""

from typing import NamedTuple

import torch

from kvcompat.eviction.feed import Feed
from kvcompat.eviction.rotation import Rotary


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
    def of(cls, feed: Feed, length: int, like: torch.Tensor) -> "Phases":
        rotary = feed.rotary
        assert rotary is not None
        angles = torch.arange(length)[:, None] * rotary.rates
        table = torch.polar(torch.full_like(angles, rotary.amplitude), angles).to(torch.complex64)
        still = table.new_ones(length, like.shape[3] // 2 - len(rotary.rates))
        return cls(torch.cat((table, still), 1).to(like.device))

    def at(self, positions: torch.Tensor) -> "Phases":
        """For [batch or 1, 1, tokens], to be used on every head."""
        return Phases(self.table[positions])

    def turn(self, x: torch.Tensor) -> torch.Tensor:
        return (x.float().view(torch.complex64) * self.table).view(torch.float32)

    def turn_each(self, keys: torch.Tensor, order: torch.Tensor, feed: Feed) -> torch.Tensor:
        """Each head has its own order. The layers share the result's memory, which is then still in the CPU's cache."""
        room = feed.once("room", keys.device, lambda: self.table.new_empty(order.numel(), self.table.shape[1]))
        phases = torch.index_select(self.table, 0, order.flatten(), out=room).view(*order.shape, -1)
        return phases.mul_(keys.float().view(torch.complex64)).view(torch.float32)
