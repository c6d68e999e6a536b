"""Between the tuples of a stock family outside the bridge, and the cache that it takes now."""

from typing import Any

import torch

from kvcompat.caches.pairs import Slot
from kvcompat.errors import CompatError
from kvcompat.host.cache import DynamicCache, cache_utils, read_pairs, write_pairs


def to_host(model: Any, slots: list[Slot], encoded: torch.Tensor | None) -> Any:
    """A new cache that shares these tensors. `encoded` is what the layers cross-attend to."""
    layers = [_checked(model, index, slot) for index, slot in enumerate(slots)]
    own = _holding([layer[:2] for layer in layers])
    if encoded is None:
        return own
    # Old layers recomputed a cross-attention pair of another length, such as the one that prefix tuning makes.
    reusable = all(len(layer) == 4 and layer[2].shape[2] == encoded.shape[1] for layer in layers)
    return cache_utils.EncoderDecoderCache(own, _holding([layer[2:] for layer in layers] if reusable else []))


def from_host(cache: Any) -> list[Slot]:
    if not hasattr(cache, "self_attention_cache"):
        return read_pairs(cache)
    own, cross = read_pairs(cache.self_attention_cache), read_pairs(cache.cross_attention_cache)
    cross += [None] * (len(own) - len(cross))
    return [pair and (*pair, *(other or ())) for pair, other in zip(own, cross, strict=False)]


def _holding(pairs: list[Any]) -> Any:
    cache = DynamicCache()
    write_pairs(cache, pairs, pairs[0][0].shape[2] if pairs else 0)
    return cache


def _checked(model: Any, index: int, slot: Slot) -> tuple[torch.Tensor, ...]:
    tensors = tuple(slot) if isinstance(slot, tuple | list | torch.Tensor) else ()
    if len(tensors) not in (2, 4) or any(getattr(tensor, "ndim", 0) != 4 for tensor in tensors):
        raise CompatError(
            f"Layer {index} of this cache is not in a layout that kvcompat can give to {type(model).__name__}. Pass "
            "(key, value), or four tensors with cross-attention, each [batch, heads, tokens, dim]."
        )
    return tensors


def is_folded(slots: list[Slot]) -> bool:
    return bool(slots) and getattr(slots[0][0], "ndim", 0) == 3


def unfold(slots: list[Slot], heads: int) -> list[Slot]:
    return [(keys.mT.unflatten(0, (-1, heads)), values.unflatten(0, (-1, heads))) for keys, values in slots]


def fold(slots: list[Slot]) -> tuple[Slot, ...]:
    return tuple((keys.flatten(0, 1).mT, values.flatten(0, 1)) for keys, values in slots)
