"""`DynamicCache` with the members that it has lost."""

import functools
from collections.abc import Iterator
from typing import Any

import torch

from kvcompat import history
from kvcompat.helpers.cache import as_pairs, crop_cache, keep_all_tokens
from kvcompat.host.cache import GROWING_LAYERS, DynamicCache, cache_utils
from kvcompat.host.version import RELEASE

_ZERO_EMPTIES = RELEASE < history.RELATIVE_CROP


class IndexedCache(DynamicCache):
    """Reads as pairs, converts to and from them, and crops to a length."""

    #: Whether old code would have held tuples in its place, because no caller asked for a `Cache`.
    stands_for_pairs = False

    def __getitem__(self, layer_idx: int) -> Any:
        layer = self.layers[layer_idx]
        return layer.keys, layer.values

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def to_legacy_cache(self) -> Any:
        return tuple(self)

    @classmethod
    def from_legacy_cache(cls, past_key_values: Any = None, num_hidden_layers: int | None = None) -> Any:
        cache = cls()
        for index, (keys, values) in enumerate(as_pairs(past_key_values) or ()):
            cache.update(keys, values, index)
        return cache

    def get_max_cache_shape(self, layer_idx: int = 0) -> int | None:
        return -1

    def crop(self, max_length: int) -> None:
        """Zero means what it does on the host, which calls this too. `crop_cache` always empties the cache for it."""
        if max_length < 0:
            super().crop(max_length)
        elif max_length or _ZERO_EMPTIES:
            crop_cache(self, max_length)


def _entry_of(name: str) -> Any:
    return property(
        lambda layer: getattr(layer.owner, name)[layer.index],
        lambda layer, tensor: getattr(layer.owner, name).__setitem__(layer.index, tensor),
    )


class _ListLayer(getattr(cache_utils, "DynamicLayer", object)):  # type: ignore[misc]
    """What transformers sees of one entry of the lists."""

    keys, values = _entry_of("key_cache"), _entry_of("value_cache")

    def __init__(self, owner: Any, index: int) -> None:
        self.owner, self.index, self.is_initialized = owner, index, torch.is_tensor(owner.key_cache[index])


class ListCache(IndexedCache):
    """Keeps its tensors in the lists `key_cache` and `value_cache`, and counts `seen_tokens`."""

    # A subclass need not call the constructor.
    layer_class_to_replicate, offloading, _seen_tokens = None, False, 0

    def __init__(self, num_hidden_layers: int | None = None) -> None:
        self.key_cache: list[Any] = []
        self.value_cache: list[Any] = []

    def __init_subclass__(cls) -> None:
        if written := vars(cls).get("update"):

            @functools.wraps(written)
            def update(self: Any, *args: Any, kwargs: Any = None, **others: Any) -> Any:
                extra: Any = ({},) if kwargs is not None and written.__code__.co_argcount > 4 else ()
                return written(self, *args, *extra, **others)

            cls.update = update  # type: ignore[method-assign]

    @property
    def layers(self) -> list[Any]:
        return [_ListLayer(self, index) for index in range(len(self))]

    @property
    def seen_tokens(self) -> int:
        return self._seen_tokens

    @seen_tokens.setter
    def seen_tokens(self, count: int) -> None:
        self._seen_tokens = count

    def __len__(self) -> int:
        return len(getattr(self, "key_cache", ()))

    def __getitem__(self, layer_idx: int) -> Any:
        return self.key_cache[layer_idx], self.value_cache[layer_idx]

    def update(self, key_states: Any, value_states: Any, layer_idx: int, cache_kwargs: Any = None, **_: Any) -> Any:
        if layer_idx == 0:
            self._seen_tokens += key_states.shape[-2]
        for stored, new in ((self.key_cache, key_states), (self.value_cache, value_states)):
            stored += [[] for _ in range(len(stored), layer_idx + 1)]
            stored[layer_idx] = torch.cat([stored[layer_idx], new], dim=-2) if len(stored[layer_idx]) else new
        return self.key_cache[layer_idx], self.value_cache[layer_idx]

    def get_seq_length(self, layer_idx: int = 0) -> int:
        is_filled = layer_idx < len(self) and len(self.key_cache[layer_idx])
        return self.key_cache[layer_idx].shape[-2] if is_filled else 0

    def get_max_length(self, layer_idx: int | None = None) -> int | None:
        return None

    def get_max_cache_shape(self, layer_idx: int = 0) -> int | None:
        return None

    def get_usable_length(self, new_seq_length: int, layer_idx: int = 0) -> int:
        limit, stored = self.get_max_length() or self.get_max_cache_shape(), self.get_seq_length(layer_idx)
        return stored if limit is None else min(stored, limit - new_seq_length)

    def get_query_offset(self, layer_idx: int = 0) -> int:
        return self.get_usable_length(1, layer_idx)

    def get_mask_sizes(self, queries: Any, layer_idx: int) -> tuple[int, int]:
        count = len(queries) if torch.is_tensor(queries) else queries
        return self.get_usable_length(count, layer_idx) + count, 0

    def crop(self, max_length: int) -> None:
        if max_length or _ZERO_EMPTIES:
            length = max(self.get_seq_length() + max_length, 0) if max_length < 0 else max_length
            self._seen_tokens = length if length < self.get_seq_length() else self._seen_tokens
            for stored in (self.key_cache, self.value_cache):
                stored[:] = [tensor[..., :length, :] if len(tensor) else tensor for tensor in stored]

    def hold(self, pairs: Any) -> "ListCache":
        """Take these tensors, uncopied, in place of its own."""
        self.key_cache = [pair[0] if pair else [] for pair in pairs]
        self.value_cache = [pair[1] if pair else [] for pair in pairs]
        return self


def only_grows(cache: Any) -> bool:
    """Whether this is a stock `DynamicCache` of keys and values alone."""
    return type(cache) is DynamicCache and not cache.offloading and {*map(type, cache.layers)} <= GROWING_LAYERS


def give_lists(cache: Any) -> None:
    """Turn such a cache into a `ListCache`, in place, since its other holders must see what old code does to it."""
    pairs, seen = as_pairs(keep_all_tokens(cache)), cache.get_seq_length()
    del cache.layers, cache.layer_class_to_replicate
    cache.__class__ = ListCache
    cache.hold(pairs).seen_tokens = seen
