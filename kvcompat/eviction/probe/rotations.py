"""Which rotation takes a token's key from one position to another."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any

import torch

from kvcompat.eviction.rotation import Rotation, Rotor

#: GPT-J and CodeGen keep sines and then cosines, for each position.
_TABLE = "embed_positions"


def _tensors(decoder: Any) -> Iterator[tuple[str, torch.Tensor]]:
    for module in decoder.modules():
        yield from ((name, it) for name, it in (vars(module) | module._buffers).items() if isinstance(it, torch.Tensor))


def frequencies(decoder: Any) -> list[tuple[float, ...]]:
    """All that the decoder's modules hold."""
    found: dict[tuple[float, ...], None] = {}
    for name, tensor in _tensors(decoder):
        if "inv_freq" in name and tensor.dim() == 1 and not tensor.is_meta:
            found[tuple(tensor.tolist())] = None
        elif name == _TABLE and tensor.dim() == 2 and len(tensor) > 1:
            found[tuple(torch.atan2(*tensor[1].cpu().double().chunk(2)).tolist())] = None
    return list(found)


def table_length(decoder: Any) -> int | None:
    return next((len(tensor) for name, tensor in _tensors(decoder) if name == _TABLE), None)


def candidates(rates: list[tuple[float, ...]], attention: Any, size: int) -> Iterator[Rotation]:
    """The usual ones come first. A norm's weights count where the model applies it after the rotation."""
    weights = (tuple(it.tolist()) for it in attention.parameters() if it.shape == (size,) and not it.is_meta)
    for gains, sign, each, are_neighbours in product((None, *weights), (1, -1), rates, (False, True)):
        for start in dict.fromkeys((0, size - 2 * len(each))) if 2 * len(each) <= size else ():
            yield replace(Rotation.of_pairs([sign * rate for rate in each], size, start, are_neighbours), gains=gains)


def explains(rotation: Rotation, near: torch.Tensor, far: torch.Tensor, distances: torch.Tensor, slack: float) -> bool:
    """Each pair of channels must fit, since a few of them are much larger than the rest."""
    rotor = Rotor(rotation, near.device)
    near, far = (rotor.without_gains(keys, keys)[1] for keys in (near, far))
    error, size = ((x**2).sum((0, 1, 2)) for x in (rotor.by(distances)(near) - far, far))
    return bool((error <= slack**2 * (size + size[rotor.partners])).all())
