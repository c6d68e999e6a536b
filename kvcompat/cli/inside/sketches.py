"""A few numbers that stand for a tensor of any size. `kvcompat.cli.values` compares them."""

from __future__ import annotations

from collections.abc import Container, Iterator
from typing import Any

import torch

from .calls import CACHE_NAMES, stored_pairs

_GROUPS = 16
_MASKED = -6e4  # from here down, each release has its own number for "ruled out"


def sketches(value: Any, path: str, mask: torch.Tensor | None, keys: Container[Any] = ()) -> dict[str, Any]:
    """One for each tensor or None in a nest of tuples and dictionaries, by its path. Caches are left out.

    Of a tuple or dictionary that has some of `keys`, only those are followed.
    """
    return {place: None if item is None else sketch(item, mask) for place, item in _leaves(value, path, keys)}


def _leaves(value: Any, path: str, keys: Container[Any]) -> Iterator[tuple[str, torch.Tensor | None]]:
    if value is None or isinstance(value, torch.Tensor):
        yield path, value
    elif isinstance(value, dict):
        for key in [key for key in value if key in keys] or value:
            if key not in CACHE_NAMES:
                yield from _leaves(value[key], f"{path}.{key}", keys)
    elif isinstance(value, (tuple, list)) and not _is_cache(value):
        indices = range(len(value))
        for index in [index for index in indices if index in keys or index - len(value) in keys] or indices:
            yield from _leaves(value[index], f"{path}[{index}]", keys)


def _is_cache(value: Any) -> bool:
    """A layer's result may hold one pair too, but it starts with hidden states."""
    return bool(stored_pairs(value)) and getattr(value[0], "ndim", None) in (None, 5)


def sketch(tensor: torch.Tensor, mask: torch.Tensor | None) -> dict[str, Any]:
    """Its shape and, for each group of rows, the norm and two projections. These move about as far as the rows do."""
    if tensor.is_meta or not tensor.numel():
        return {"shape": list(tensor.shape), "groups": [], "nans": 0}
    numbers = _without_padding(torch.atleast_2d(tensor.detach()).float(), mask)
    rows = numbers.masked_fill(numbers < _MASKED, -1).nan_to_num(0, -_MASKED).flatten(0, -2)
    across, down = (_weights(size).to(rows.device) for size in reversed(rows.shape))
    parts = torch.cat([rows.square().sum(1, keepdim=True), (rows[:, None] * across).sum(2) * down.T], dim=1)
    groups = torch.stack([group.sum(0) for group in parts.chunk(_GROUPS)])
    groups[:, 0].sqrt_()
    return {"shape": list(tensor.shape), "groups": groups.tolist(), "nans": int(numbers.isnan().sum())}


def _weights(size: int) -> torch.Tensor:
    """Two rows, near 1 in size and in no pattern. They take nothing from the program's random numbers."""
    phases = torch.arange(1, size + 1, dtype=torch.float64, device="cpu").square()
    return (torch.stack([phases.cos(), phases.sin()]) * 2**0.5).float()


def _without_padding(numbers: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
    """What a model makes of padding is arbitrary. Tokens are on the last axis but one."""
    if mask is None or numbers.dim() < 3 or len(numbers) % len(mask) or numbers.shape[-2] > mask.shape[1]:
        return numbers
    is_padding = ~mask[:, -numbers.shape[-2] :].repeat_interleave(len(numbers) // len(mask), dim=0)
    return numbers.masked_fill(is_padding.to(numbers.device).view(len(numbers), *[1] * (numbers.dim() - 3), -1, 1), 0)
