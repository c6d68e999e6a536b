"""Moving rotated keys to other positions, by angles that stay exact at any distance."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import torch

#: Angles are counted in whole parts of a turn, since in float32 one is 0.03 off by position 1,000,000, and not every
#: device has float64.
_PARTS = 2**32


@dataclass(frozen=True)
class Rotation:
    """What one position more does to a layer's keys. Each field has an entry for each channel."""

    #: The channel that it turns with.
    partners: tuple[int, ...]
    #: Radians, with opposite signs in a pair. Zero for a channel that does not turn.
    rates: tuple[float, ...]
    #: What the model multiplies the keys by after it has turned them.
    gains: tuple[float, ...] | None = None

    @classmethod
    def of_pairs(cls, rates: Sequence[float], size: int, start: int = 0, are_neighbours: bool = False) -> "Rotation":
        """The channels that turn begin at `start`. They pair off as two halves, unless they `are_neighbours`."""
        partners, signed = list(range(size)), [0.0] * size
        for pair, rate in enumerate(rates):
            first = start + (2 * pair if are_neighbours else pair)
            second = first + (1 if are_neighbours else len(rates))
            partners[first], partners[second], signed[first], signed[second] = second, first, -rate, rate
        return cls(tuple(partners), tuple(signed))

    def has_rates_of(self, other: "Rotation") -> bool:
        """Releases and devices round them differently."""
        return all(math.isclose(*pair, rel_tol=1e-4) for pair in zip(self.rates, other.rates, strict=True))


class Turn(NamedTuple):
    """Rotates [batch, heads, tokens, size] by one set of angles, in float32."""

    partners: torch.Tensor
    cos: torch.Tensor
    sin: torch.Tensor

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        partners = self.partners.expand_as(x) if self.partners.ndim == 1 else self.partners
        return (x * self.cos).addcmul_(x.gather(3, partners), self.sin)

    def fitted(self, like: torch.Tensor) -> "Turn":
        """For many tensors of one shape."""
        return Turn(self.partners.expand_as(like), self.cos, self.sin)


class Rotor:
    """A rotation on one device."""

    def __init__(self, rotation: Rotation, device: torch.device) -> None:
        partners, gains = rotation.partners, rotation.gains
        self.partners = torch.tensor(partners, device=device)
        self.parts = torch.tensor([round(rate / math.tau * _PARTS) for rate in rotation.rates], device=device)
        self.gains = None if gains is None else torch.tensor(gains, device=device, dtype=torch.float32)
        pairs = [channel for first, second in enumerate(partners) if first < second for channel in (first, second)]
        still = [channel for channel, partner in enumerate(partners) if channel == partner]
        #: An order of the channels in which those that turn together are side by side.
        self.paired = torch.tensor(pairs + still, device=device)

    def angles(self, distances: torch.Tensor) -> torch.Tensor:
        """From [batch or 1, tokens] to [batch or 1, 1, tokens, size]."""
        return ((distances[:, None, :, None] * self.parts) & (_PARTS - 1)).float() * (math.tau / _PARTS)

    def by(self, distances: torch.Tensor) -> Turn:
        return self.through(self.angles(distances))

    def through(self, angles: torch.Tensor) -> Turn:
        return Turn(self.partners, angles.cos(), angles.sin())

    def without_gains(self, queries: torch.Tensor, keys: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """A pair that has the same product, and can be turned."""
        if self.gains is None:
            return queries, keys
        return (queries * self.gains).to(queries.dtype), (keys / self.gains).to(keys.dtype)

    def with_gains(self, keys: torch.Tensor) -> torch.Tensor:
        return keys if self.gains is None else keys * self.gains


@lru_cache(64)
@torch.inference_mode(False)
def rotor(rotation: Rotation, device: torch.device) -> Rotor:
    return Rotor(rotation, device)
