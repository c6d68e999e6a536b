"""A cache as a sequence of (key, value) pairs, one for each layer that has been written."""

from collections.abc import Callable, Iterator
from typing import Any

from kvcompat import history
from kvcompat.caches.entries import entry_of
from kvcompat.dating.callers import asking_frame, is_users_frame
from kvcompat.host import capabilities
from kvcompat.host.cache import GROWING_LAYERS, HAS_LAYERS, DynamicCache, allow_loading, cache_utils, halves
from kvcompat.host.compiler import is_compiling
from kvcompat.legacy.attributes import revive
from kvcompat.legacy.cache import lists
from kvcompat.legacy.calls import date_asking
from kvcompat.patching import journal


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
        if is_compiling() or not is_users_frame(frame := asking_frame()):
            return original(self)
        date = date_asking(frame, self)
        is_old = date.is_old and date.may_be_before(history.CACHE_TRIPLES)
        return iter([entry_of(long, is_old) for long in original(self) if not is_old or long[0] is not None])

    return __iter__


def _length(original: Callable[..., int]) -> Callable[..., int]:
    def __len__(self: Any) -> int:
        count = original(self)
        if not count or getattr(self.layers[-1], "keys", True) is not None or is_compiling():
            return count
        is_old = date_asking(asking_frame(), self).means_old(history.PREFILLED_LAYERS, "the length of an empty cache")
        return len(lists.read(self, "keys")) if is_old else count

    return __len__


def install() -> None:
    if not HAS_LAYERS:
        return
    journal.set(DynamicCache, "__len__", _length(DynamicCache.__len__))
    # Old code allows `torch.load` a DynamicCache, which had no layers. A saved entry is rebuilt with `tuple`.
    allow_loading(*GROWING_LAYERS, tuple)
    if capabilities.iterates_in_triples:
        for cls in (DynamicCache, cache_utils.EncoderDecoderCache):
            revive(cls, "__getitem__", _getitem)
            journal.wrap(cls, "__iter__", _iterator)
