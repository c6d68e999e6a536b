"""Between the tuples of a stock model that needs a cache of its own, and the cache that it takes now."""

from typing import Any

import torch

from kvcompat.caches.entries import shortened
from kvcompat.caches.pairs import Slot
from kvcompat.errors import CompatError
from kvcompat.host.cache import cache_of, cache_utils, halves, read_pairs


def to_host(model: Any, slots: list[Slot], encoded: torch.Tensor | None) -> Any:
    """A new cache that shares these tensors. `encoded` is what the layers cross-attend to."""
    layers = [_checked(model, index, slot) for index, slot in enumerate(slots)]
    own = cache_of([layer[:2] for layer in layers])
    if encoded is None:
        return own
    # Old layers recomputed a cross-attention pair of another length, such as the one that prefix tuning makes.
    reusable = all(len(layer) == 4 and layer[2].shape[2] == encoded.shape[1] for layer in layers)
    return cache_utils.EncoderDecoderCache(own, cache_of([layer[2:] for layer in layers] if reusable else []))


def from_host(cache: Any) -> list[Slot]:
    if len(halves(cache)) == 1:
        return read_pairs(cache)
    own, cross = map(read_pairs, halves(cache))
    cross += [None] * (len(own) - len(cross))
    return [pair and (*pair, *(other or ())) for pair, other in zip(own, cross, strict=False)]


def _checked(model: Any, index: int, slot: Slot) -> Slot:
    tensors = tuple(shortened(slot)) if isinstance(slot, tuple | list | torch.Tensor) else ()
    if len(tensors) not in (2, 4) or any(getattr(tensor, "ndim", 0) != 4 for tensor in tensors):
        raise CompatError(
            f"Layer {index} of this cache is not in a layout that kvcompat can give to {type(model).__name__}. Pass "
            "(key, value), or four tensors with cross-attention, each [batch, heads, tokens, dim]."
        )
    return tensors
