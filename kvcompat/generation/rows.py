"""Choosing and repeating the rows of a cache, as beams do."""

from typing import Any

import torch

from kvcompat.bridge.links import Link
from kvcompat.caches.memory import recall, remember
from kvcompat.caches.pairs import PairCache
from kvcompat.generation.conventions import REORDER, own_hook


def select_rows(model: Any, cache: Any, rows: torch.Tensor) -> Any:
    """A model's own `_reorder_cache` was given tuples only, and knows their layout."""
    memory, is_own = recall(cache), own_hook(model, REORDER) is not None
    if is_own and (isinstance(cache, PairCache) or not hasattr(cache, "reorder_cache")):
        hook = getattr(model, REORDER)
        reorder = hook.target if isinstance(hook, Link) else hook
        if isinstance(cache, PairCache):
            cache.fill(reorder(tuple(cache), rows), cache.evicted)
        else:
            cache = reorder(cache, rows)
    elif hasattr(cache, "reorder_cache"):
        cache.reorder_cache(rows)
    else:
        pairs = PairCache(list(cache))
        pairs.reorder_cache(rows)
        cache = tuple(pairs)
    if memory:
        remember(cache, memory.with_rows(rows))
    return cache
