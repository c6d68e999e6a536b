"""Rotating every key on every step, as H2O's rolling positions need.

A key is stored as if it had the last position in a full cache, which is where a new one comes. The two channels that
turn together are side by side, so that a rotation is one complex product.
"""

import torch

from kvcompat.eviction.attention import cast
from kvcompat.eviction.rotation import Rotor
from kvcompat.host.compiler import is_tracing


def packed(keys: torch.Tensor, rotor: Rotor, distances: torch.Tensor) -> torch.Tensor:
    """As they are stored, once they have moved that far."""
    return cast(rotor.by(distances)(keys), keys).gather(3, rotor.paired.expand_as(keys))


def unpacked(keys: torch.Tensor, rotor: Rotor, distances: torch.Tensor) -> torch.Tensor:
    return cast(rotor.by(distances)(keys.gather(3, rotor.paired.argsort().expand_as(keys))), keys)


def phases(rotor: Rotor, slots: int, budget: int) -> torch.Tensor:
    """For each place in the cache, the cosine and the sine that take each pair there: [slots, size / 2, 2]."""
    angles = rotor.angles(torch.arange(slots, device=rotor.parts.device)[None] - budget)[0, 0, :, rotor.paired[1::2]]
    return torch.stack((angles.cos(), angles.sin()), -1)


class Roller:
    """For one step of a group, whose tokens are in this order: [layers, batch, heads, slots]."""

    def __init__(self, rotor: Rotor, table: torch.Tensor, order: torch.Tensor, to_last: torch.Tensor | None) -> None:
        self.rotor, self.table, self.order = rotor, table, order
        self.turn = None if to_last is None else rotor.by(to_last)
        self.channels: tuple[torch.Tensor, torch.Tensor] | None = None

    def packed(self, query: torch.Tensor, key: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        query, key = self.rotor.without_gains(query, key)
        key = key if self.turn is None else cast(self.turn(key), key)
        if self.channels is None:
            self.channels = self.rotor.paired.expand_as(query), self.rotor.paired.expand_as(key)
        return query.gather(3, self.channels[0]), key.gather(3, self.channels[1])

    def in_place(self, columns: torch.Tensor, index: int) -> torch.Tensor:
        """One layer's keys, each at its place in the cache, in float32."""
        if is_tracing():  # the compiler makes no code for complex numbers
            cos, sin = self.table[self.order[index].flatten(0, 1)].unbind(-1)
            x, y = columns.mT.unflatten(2, (-1, 2)).unbind(-1)
            return torch.stack((x * cos - y * sin, x * sin + y * cos), -1).flatten(2).mT
        if index == 0:  # the layers share this memory, so that it is still in the CPU's cache
            room = self.table.new_empty(columns.mT.shape)
            self.rows, self.pairs, self.turned = (
                room.view(-1, *self.table.shape[1:]),
                room.view(torch.complex64),
                room.mT,
            )
            self.orders = self.order.flatten(1).unbind()
        torch.index_select(self.table, 0, self.orders[index], out=self.rows)
        self.pairs.mul_(cast(columns, self.table).mT.view(torch.complex64))
        return self.turned
