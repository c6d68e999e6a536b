"""A cache as a sequence of (key, value) pairs, one for each layer that has been written."""

import dis
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch

from kvcompat import history
from kvcompat.host.cache import HAS_LAYERS, DynamicCache, cache_utils, halves, has_slid
from kvcompat.host.compiler import is_compiling
from kvcompat.host.version import has
from kvcompat.introspection.callers import asking_frame, predates
from kvcompat.journal import journal
from kvcompat.legacy.cache import lists

_KNOWS_LAYERS = r"DynamicCache\(config|\bmasking_utils\b|past_key_values\.update\(|DynamicLayer|CacheLayerMixin"
_KNOWS_TRIPLES = r"_sliding_window_tensor|ddp_cache_data"


def _unpacks(frame: FrameType, count: int) -> bool:
    return tuple(frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 2]) == (dis.opmap["UNPACK_SEQUENCE"], count)


class _Entry(tuple[Any, ...]):
    """A layer's tensors as old code knows them. Code that asks for the host's longer form gets that."""

    longer: tuple[Any, ...]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.longer) if _unpacks(sys._getframe(1), len(self.longer)) else super().__iter__()

    def __getitem__(self, index: Any) -> Any:
        is_beyond = isinstance(index, int) and index >= len(self)
        return self.longer[index] if is_beyond else super().__getitem__(index)

    def __reduce__(self) -> Any:
        return tuple, (tuple(self),)


def _entry(short: tuple[Any, ...], longer: tuple[Any, ...]) -> _Entry:
    entry = _Entry(short)
    entry.longer = longer
    return entry


def entries(cache: Any) -> list[tuple[Any, ...]]:
    """Two tensors for each layer, or four once an encoder's keys and values are there too."""
    sides = [side for half in halves(cache) for side in (half.key_cache, half.value_cache)]
    return list(zip(*(sides if sides[-1] else sides[:2]), strict=False))


def _getitem(self: Any, layer_idx: Any) -> Any:
    found = entries(self)
    if isinstance(layer_idx, slice):
        return tuple(found[layer_idx])
    if layer_idx >= len(found):
        raise KeyError(f"The cache has {len(found)} layers, so it has no layer {layer_idx}.")
    return found[layer_idx]


def _iterator(original: Callable[..., Any]) -> Callable[..., Any]:
    def __iter__(self: Any) -> Iterator[Any]:
        if is_compiling() or not predates(asking_frame(), history.CACHE_TRIPLES, _KNOWS_TRIPLES):
            return original(self)
        if any(has_slid(layer) for half in halves(self) for layer in half.layers):
            return original(self)  # pairs would pass for the whole history
        return map(_entry, entries(self), original(self))

    return __iter__


def _length(original: Callable[..., int]) -> Callable[..., int]:
    def __len__(self: Any) -> int:
        count = original(self)
        if not count or getattr(self.layers[-1], "keys", True) is not None or is_compiling():
            return count
        is_old = predates(asking_frame(), history.PREFILLED_LAYERS, _KNOWS_LAYERS)
        return len(lists.read(self, "keys")) if is_old else count

    return __len__


def restore() -> None:
    if not HAS_LAYERS:
        return
    journal.set(DynamicCache, "__len__", _length(DynamicCache.__len__))
    if has(history.CACHE_TRIPLES):
        torch.serialization.add_safe_globals([tuple])  # which is what a saved entry is rebuilt with
        for cls in (DynamicCache, cache_utils.EncoderDecoderCache):
            journal.set(cls, "__getitem__", _getitem)
            journal.wrap(cls, "__iter__", _iterator)
