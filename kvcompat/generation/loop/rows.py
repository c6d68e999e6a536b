"""Choosing and repeating the rows of a cache, as beams do."""

import contextlib
from typing import Any

import torch

from kvcompat.bridge.links import unlinked
from kvcompat.caches.forms import evicted_from, tensors_in
from kvcompat.caches.pairs import PairCache
from kvcompat.caches.token_log import read_log, write_log
from kvcompat.generation.conventions import users_hook
from kvcompat.host.generation import REORDER


def select_rows(model: Any, cache: Any, rows: torch.Tensor, of: int) -> Any:
    """`of` is how many rows the cache has."""
    log = read_log(cache)
    if isinstance(cache, PairCache) and users_hook(model, REORDER):
        cache.fill(_of_tuples(model, tuple(cache), rows, of), cache.evicted)
    elif hasattr(cache, "reorder_cache"):
        cache.reorder_cache(rows)
    elif cache is not None:
        evicted = evicted_from(cache)
        cache = _of_tuples(model, cache, rows, of)
        cache = tuple(PairCache(cache, evicted)) if evicted else cache
    if log:
        write_log(cache, log.with_rows(rows))
    return cache


def _of_tuples(model: Any, cache: Any, rows: torch.Tensor, of: int) -> Any:
    """A model's `_reorder_cache` was given tuples only, and knows their layout."""
    is_hooks = len(rows) == of and users_hook(model, REORDER)
    if not is_hooks and all(tensor.dim() == 3 and len(tensor) % of == 0 for tensor in tensors_in(cache)):
        # Heads are folded into the rows, and such a hook takes the number of rows from the indices.
        heads = len(tensors_in(cache)[0]) // of
        rows = (rows[:, None] * heads + torch.arange(heads, device=rows.device)).flatten()
    elif len(rows) == of or users_hook(model, REORDER):  # a stock one may insist on as many rows
        with contextlib.suppress(NotImplementedError):  # the placeholder that models once inherited
            if (hook := unlinked(model, REORDER)) is not None:
                return hook(cache, rows)
    pairs = PairCache(list(cache))
    pairs.map_rows(lambda tensor: tensor.index_select(0, rows.to(tensor.device)))  # these may not be the log's rows
    return tuple(pairs)
