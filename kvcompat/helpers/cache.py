"""Read and replace the tensors of a `Cache`. None of these functions copies a tensor."""

from collections.abc import Sequence
from typing import Any

import torch

from kvcompat.errors import CompatError
from kvcompat.host.cache import Cache, Pair, cache_of, plain_layer
from kvcompat.ops.masks import columns_after

_GROWING_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer")


def as_pairs(cache: Any) -> Any:
    """The (key, value) of each filled layer, as a tuple. Anything but a `Cache` is returned as it is."""
    if not isinstance(cache, Cache):
        return cache
    _check_has_layers(cache)
    pairs = [read_layer(cache, index) for index in range(len(cache.layers))]
    while pairs and pairs[-1] is None:
        pairs.pop()
    return tuple(pairs)


def as_cache(pairs: Any) -> Any:
    """A new `DynamicCache` over these pairs, or over another cache's. Extending it leaves the original as it is."""
    return None if pairs is None else cache_of([_checked(pair) for pair in as_pairs(pairs)])


def read_layer(cache: Any, layer_idx: int) -> Pair | None:
    """One layer's (key, value), or None if there is no cache or the layer is still empty."""
    if cache is None or layer_idx >= len(cache):
        return None
    if hasattr(cache, "hold"):  # a ListCache
        return cache[layer_idx] if len(cache.key_cache[layer_idx]) else None
    layer = cache.layers[layer_idx]
    if getattr(layer.keys, "ndim", 0) < 2:
        return None
    if layer.keys.shape[-2] != layer.get_seq_length():
        raise CompatError(
            f"Layer {layer_idx} of the cache is a {type(layer).__name__} that holds {layer.keys.shape[-2]} "
            f"positions for {layer.get_seq_length()} tokens, so it has no plain (key, value). Pass the model a "
            "DynamicCache() with no config, which keeps every token."
        )
    return layer.keys, layer.values


def write_layer(cache: Any, layer_idx: int, pair: Sequence[torch.Tensor] | None) -> None:
    """Make a layer hold exactly this (key, value), as eviction needs. With no cache, do nothing."""
    if cache is None:
        return
    if not isinstance(cache, Cache):
        cache[layer_idx] = pair
        return
    keys, values = _checked(pair)
    if hasattr(cache, "hold"):  # a ListCache
        if layer_idx >= len(cache):
            cache.update(keys, values, layer_idx)
        cache.key_cache[layer_idx], cache.value_cache[layer_idx] = keys, values
        return
    layers = keep_all_tokens(cache).layers
    if layer_idx >= len(layers) or getattr(layers[layer_idx].keys, "ndim", 0) < 2:
        cache.update(keys[..., :0, :], values[..., :0, :], layer_idx)
    layers[layer_idx].keys, layers[layer_idx].values = keys, values


def keep_all_tokens(cache: Any) -> Any:
    """Stop a cache from dropping what leaves a sliding window; the mask still hides it. Returns the cache."""
    if cache is None:
        return None
    _check_has_layers(cache)
    for index, layer in enumerate(cache.layers):
        kind = type(layer)
        if kind.__module__.startswith("transformers.") and kind.__name__ not in _GROWING_LAYERS:
            raise CompatError(f"This code resizes its cache, which a {kind.__name__} cannot do. Use a DynamicCache.")
        if layer.is_sliding:
            cache.layers[index] = plain_layer(*(read_layer(cache, index) or ()))
    return cache


def crop_cache(cache: Any, length: int, *, zero_empties: bool = True) -> Any:
    """Keep the first `length` tokens or, if it is negative, drop that many. A `Cache` changes in place. Returns it.

    This is what `Cache.crop` once did, even to layers that have evicted, which `kvcompat.crop` would refuse.
    """
    if not isinstance(cache, Cache | tuple | list):  # such as an image
        return cache.crop(length)
    length = int(length)
    if not (length or zero_empties):
        return cache
    if not isinstance(cache, Cache):
        return tuple((keys[..., :length, :], values[..., :length, :]) for keys, values in cache)
    stored = cache.get_seq_length()
    excess = min(-length, stored) if length < 0 else stored - length
    if excess > 0:
        cache.crop(-excess)
    return cache


def new_positions(hidden_states: torch.Tensor, cache: Any, layer_idx: int) -> torch.Tensor:
    """The slots that these tokens will take, once called `cache_position`. Call it before the layer's `update`."""
    return columns_after(0 if cache is None else cache.get_seq_length(layer_idx), hidden_states)


def max_cache_length(cache: Any) -> int | None:
    """The capacity of a static cache, or None for one that grows."""
    sizes = [getattr(layer, "max_cache_len", None) for layer in cache.layers]
    return max(filter(None, sizes), default=None)


def _check_has_layers(cache: Any) -> None:
    if not hasattr(cache, "layers"):
        raise CompatError(
            f"A {type(cache).__name__} has no layers of (key, value). Migrated code needs transformers 4.56 or later "
            "and, of an encoder-decoder cache, its self_attention_cache or cross_attention_cache."
        )


def _checked(pair: Any) -> Pair:
    items = tuple(pair) if isinstance(pair, tuple | list | torch.Tensor) else (pair,)
    if (
        len(items) != 2
        or not all(getattr(item, "ndim", 0) == 4 for item in items)
        or items[0].shape[2] != items[1].shape[2]
    ):
        found = ", ".join(str(list(item.shape)) if torch.is_tensor(item) else type(item).__name__ for item in items)
        raise CompatError(
            f"A cache layer is a key and a value of shape [batch, heads, tokens, dim], not ({found}). "
            "For another layout, run the original code under kvcompat.patch."
        )
    return items[0], items[1]
