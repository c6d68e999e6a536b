"""The forms that a cache comes in: pairs, which are values, and objects, which a model changes."""

from typing import Any

import torch

from kvcompat.caches.entries import Entry, shortened
from kvcompat.caches.pairs import PairCache, Slot, length_of
from kvcompat.errors import CompatError
from kvcompat.host.cache import Cache, acts_as_cache, check_whole, is_plain, read_pairs


def is_pairs(cache: Any) -> bool:
    """Whether this is a cache in one of the tuple convention's forms."""
    return isinstance(cache, (tuple, list, torch.Tensor, PairCache))  # torch 2.6 cannot trace a union


def is_object(cache: Any) -> bool:
    """A cache that the model changes in place, unlike pairs, of which a copy costs nothing."""
    return acts_as_cache(cache) and not isinstance(cache, PairCache)


def is_bounded(cache: Any) -> bool:
    """Whether it is a SinkCache or an H2OCache of ours, which evicts by itself."""
    return getattr(cache, "evicts_by_itself", False)


def slots_of(cache: Any) -> list[Slot]:
    if cache is None:
        return []
    if isinstance(cache, PairCache):
        check_whole(cache)
        return cache.slots
    if isinstance(cache, Cache) and not is_plain(cache):
        raise CompatError(
            f"Tuple attention keeps its own keys and values, so it cannot use this {type(cache).__name__}. "
            "Pass no cache, tuples or an ordinary DynamicCache, and leave cache_implementation unset."
        )
    if not (isinstance(cache, Cache) or is_pairs(cache)) or (isinstance(cache, torch.Tensor) and cache.dim() < 2):
        raise CompatError(f"A {type(cache).__name__} is not a cache. Pass one (key, value) pair for each layer.")
    slots = (
        read_pairs(cache) if isinstance(cache, Cache) else [shortened(it) if type(it) is Entry else it for it in cache]
    )
    return slots if any(slot is not None for slot in slots) else []


def reported_length(cache: Any) -> int:
    """What a cache says by itself. One that evicts may count only what it holds."""
    if cache is None:
        return 0
    if isinstance(getattr(cache, "seen", None), int):
        return cache.seen
    if acts_as_cache(cache):
        return int(cache.get_seq_length() or 0)
    if isinstance(cache, tuple | list | torch.Tensor) and len(cache):
        return PairCache(list(cache[:1])).seen if length_of(cache[0]) else 0
    return 0


def stored_length(cache: Any) -> int:
    """The same, without the tokens that old attention has evicted."""
    evicted = evicted_from(cache) if isinstance(cache, tuple | list) else getattr(cache, "evicted", 0)
    return reported_length(cache) - evicted


def evicted_from(pairs: Any) -> int:
    """The count that plain pairs carry on their first keys."""
    return PairCache(list(pairs[:1])).evicted


def tensors_in(item: Any) -> list[torch.Tensor]:
    if isinstance(item, dict | tuple | list):
        return [tensor for part in (item.values() if isinstance(item, dict) else item) for tensor in tensors_in(part)]
    return [item] if isinstance(item, torch.Tensor) else []
