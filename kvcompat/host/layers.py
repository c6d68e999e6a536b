"""The layers of transformers' own caches, and how each kind gives tokens back."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from kvcompat import history
from kvcompat.host.cache import halves
from kvcompat.host.version import has

UNLIMITED = 1 << 62
_RECURRENT_STATES = ("conv_states", "conv_cache", "recurrent_states", "linear_cache")
_COUNTERS = ("seen_tokens", "_seen_tokens", "cumulative_length", "cumulative_length_int")


class _Attribute:
    """An attribute of a layer object, or of a cache that keeps a list with an item for each layer."""

    def __init__(self, owner: Any, name: str, index: int | None = None) -> None:
        self.owner, self.name, self.index = owner, name, index

    def get(self) -> Any:
        held = getattr(self.owner, self.name)
        return held if self.index is None else held[self.index]

    def set(self, value: Any) -> None:
        if self.index is None:
            setattr(self.owner, self.name, value)
        else:
            getattr(self.owner, self.name)[self.index] = value

    def drop(self) -> None:
        if self.index is None:
            self.set(None)
        else:
            del getattr(self.owner, self.name)[self.index]


def _tokens_in(tensor: Any) -> int:
    return tensor.shape[-2] if getattr(tensor, "ndim", 0) > 1 else 0


def _set_count(owner: Any, count: int) -> None:
    for name in _COUNTERS:
        held = vars(owner).get(name)
        if isinstance(held, torch.Tensor):
            held.fill_(count)  # compiled code knows it by its address
        elif held is not None:
            vars(owner)[name] = count


class Layer:
    """One that holds every token, in a tensor that grows."""

    def __init__(self, owner: Any, entries: list[_Attribute]) -> None:
        self.owner, self.entries = owner, entries

    @property
    def stored(self) -> int:
        return _tokens_in(self.entries[0].get())

    def can_keep(self, length: int, seen: int) -> bool:
        return self.stored >= seen or not self.stored or not length

    def keep(self, length: int, seen: int) -> None:
        self._slice(0, length)
        _set_count(self.owner, length)

    def room(self, seen: int) -> int:
        return UNLIMITED

    def _slice(self, start: int, stop: int) -> None:
        for entry in self.entries if self.stored else ():
            entry.set(entry.get()[..., start:stop, :])


class SlidingLayer(Layer):
    """Holds the last tokens only."""

    def can_keep(self, length: int, seen: int) -> bool:
        return not length or self._left(length) >= min(length, self.owner.sliding_window - 1)

    def _left(self, length: int) -> int:
        return max(self.stored - (self.owner.cumulative_length - length), 0)

    def keep(self, length: int, seen: int) -> None:
        stop = self._left(length)
        self._slice(max(stop - self.owner.sliding_window + 1, 0), stop)
        _set_count(self.owner, length)


class StaticLayer(Layer):
    """Preallocated. Past its size it is a window, or an error."""

    def can_keep(self, length: int, seen: int) -> bool:
        return seen <= self.stored or not self.stored or not length

    def keep(self, length: int, seen: int) -> None:
        for entry in self.entries if self.stored else ():
            entry.get()[..., length:, :] = 0  # some releases count the rows that are not zero
        _set_count(self.owner, length)

    def room(self, seen: int) -> int:
        return max(self.stored - seen - 1, 0)


class QuantizedLayer(Layer):
    """A quantized block, then the latest tokens as they are."""

    def __init__(self, owner: Any, entries: list[_Attribute], quantizer: Any, blocks: list[_Attribute]) -> None:
        super().__init__(owner, entries)
        self.quantizer, self.blocks = quantizer, blocks

    def can_keep(self, length: int, seen: int) -> bool:
        return True

    def keep(self, length: int, seen: int) -> None:
        in_block = vars(self.owner).get("cumulative_length", seen) - self.stored
        if length > in_block:
            self._slice(0, length - in_block)
        elif length:
            for entry in self.entries:
                entry.set(entry.get().new_empty(0))  # as after a flush, which `update` tells by the shape
        else:
            for entry in (*self.entries, *self.blocks):
                entry.drop()
            vars(self.owner).update({"is_initialized": False} if "is_initialized" in vars(self.owner) else {})
        if 0 < length < in_block:
            for block, axis in zip(self.blocks, (self.quantizer.axis_key, self.quantizer.axis_value), strict=True):
                kept = self.quantizer._dequantize(block.get())[..., :length, :]
                block.set(self.quantizer._quantize(kept.contiguous(), axis=axis))
        if length < in_block and hasattr(self.quantizer, "erased_length"):
            self.quantizer.erased_length = length
        _set_count(self.owner, length)

    def room(self, seen: int) -> int:
        # A flush would quantize the drafts together with the tokens that stay.
        return max(self.quantizer.residual_length - self.stored - 1, 0) if seen else 0


class OtherLayer(Layer):
    """Recurrent state, compression, or whatever else only the layer itself knows how to undo."""

    def can_keep(self, length: int, seen: int) -> bool:
        return False

    def room(self, seen: int) -> int:
        return 0


def layers_of(cache: Any) -> list[Layer]:
    cache = halves(cache)[0]
    members = vars(cache)
    if isinstance(members.get("key_cache"), list):
        return [_listed(cache, index) for index in range(len(cache.key_cache))]
    if "layers" not in members:
        return [OtherLayer(cache, [])]
    return [_layered(layer, index, members.get("cache_processor")) for index, layer in enumerate(cache.layers)]


def _listed(cache: Any, index: int) -> Layer:
    entries = [_Attribute(cache, name, index) for name in ("key_cache", "value_cache")]
    if "_quantized_key_cache" in vars(cache):
        blocks = [_Attribute(cache, name, index) for name in ("_quantized_key_cache", "_quantized_value_cache")]
        return QuantizedLayer(cache, entries, cache, blocks)
    if is_recurrent(cache):
        return OtherLayer(cache, entries)
    return (StaticLayer if vars(cache).get("max_cache_len") else Layer)(cache, entries)


def _layered(layer: Any, index: int, processor: Any) -> Layer:
    entries, kind = [_Attribute(layer, name) for name in ("keys", "values")], type(layer).__name__
    blocks = ("_quantized_keys", "_quantized_values")
    if index < len(getattr(processor, blocks[0], ())):  # 4.54 and 4.55
        return QuantizedLayer(layer, entries, processor, [_Attribute(processor, name, index) for name in blocks])
    if hasattr(layer, "residual_length"):
        return QuantizedLayer(layer, entries, layer, [_Attribute(layer, name) for name in blocks])
    if kind in ("StaticLayer", "StaticSlidingWindowLayer", "SlidingWindowLayer"):
        return StaticLayer(layer, entries)
    return {"DynamicLayer": Layer, "DynamicSlidingWindowLayer": SlidingLayer}.get(kind, OtherLayer)(layer, entries)


def keep(cache: Any, layers: list[Layer], length: int, seen: int) -> None:
    for layer in reversed(layers):  # since a layer may drop its item from a list
        layer.keep(length, seen)
    _set_count(halves(cache)[0], length)


def room(cache: Any, seen: int) -> int:
    """How many more tokens the cache can take and then give back, as if they had never been there."""
    is_quantized = hasattr(cache, "residual_length") or vars(cache).get("cache_processor") is not None
    return 0 if is_quantized and not seen else min((it.room(seen) for it in layers_of(cache)), default=UNLIMITED)


def is_recurrent(cache: Any) -> bool:
    owners = (cache, *vars(cache).get("layers", ()))
    return any(name in vars(owner) for owner in owners for name in _RECURRENT_STATES)


def capacity(cache: Any) -> int:
    """How many tokens it can see in all. Layers that are all windows see any number."""
    layers = [layer for layer in layers_of(cache) if isinstance(layer, StaticLayer)]
    is_window = "Sliding" in type(cache).__name__ or all("Sliding" in type(layer.owner).__name__ for layer in layers)
    return UNLIMITED if is_window else max(layer.stored for layer in layers)


def takes_many(cache: Any, total: int) -> bool:
    """Whether the cache can be given several tokens at once, to reach `total`."""
    if is_recurrent(cache):  # many such layers then start from no state, without a sign
        return False
    if has(history.STATIC_SLIDES_BY_MANY):
        return True
    return not any(isinstance(layer, StaticLayer) and 0 < layer.stored <= total for layer in layers_of(cache))


@contextmanager
def keeping_past(layers: list[Layer]) -> Iterator[None]:
    """Let sliding layers hold what leaves their window. `keep` must trim them before they are used again."""

    def update(layer: Any, *args: Any, **kwargs: Any) -> Any:
        layer.keys, layer.values = visible = type(layer).update(layer, *args, **kwargs)
        return visible

    sliding = [layer.owner for layer in layers if isinstance(layer, SlidingLayer)]
    for layer in sliding:
        layer.update = partial(update, layer)
    try:
        yield
    finally:
        for layer in sliding:
            del layer.update
