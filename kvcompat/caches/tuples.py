"""The real tuples that a model returns to an old caller."""

from collections.abc import Iterable
from typing import Any

import torch

from kvcompat.caches.pairs import Ownership, PairCache, Slot, first_keys
from kvcompat.caches.token_log import read_log, write_log

# On the first keys: the identity of the tuple that was returned, and the cache that has since taken its place.
_RETURNED, _LIVE = "_kvcompat_returned", "_kvcompat_live"


def returned(slots: Iterable[Slot]) -> tuple[Slot, ...]:
    pairs = tuple(slots)
    if pairs and isinstance(keys := first_keys(pairs[0]), torch.Tensor):
        vars(keys)[_RETURNED] = id(pairs)
    return pairs


def revived(cache: Any) -> Any:
    """Code that names such a tuple as only the host does expects it to be updated in place. Another cache is."""
    marks = getattr(first_keys(cache[0]), "__dict__", {}) if type(cache) is tuple and cache else {}
    if marks.get(_RETURNED) != id(cache):
        return cache
    if _LIVE not in marks:
        live = marks[_LIVE] = PairCache(cache)
        live.ownership = Ownership.IN_PLACE
        write_log(live, read_log(cache))
    return marks[_LIVE]
