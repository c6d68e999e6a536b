"""`transformers.DynamicCache` on the releases before it, so that one program can hold its own cache on all of them."""

from collections.abc import Sequence
from typing import Any

from kvcompat.caches.forms import is_bounded
from kvcompat.caches.pairs import Ownership, PairCache, Slot


class EarlyDynamicCache(PairCache):
    """The model updates it in place, and returns tuples as before."""

    def __init__(self, slots: Sequence[Slot] = ()) -> None:
        super().__init__(slots)
        self.ownership = Ownership.IN_PLACE

    @classmethod
    def from_legacy_cache(cls, past_key_values: Any = None) -> Any:
        return past_key_values if is_bounded(past_key_values) else cls(tuple(past_key_values or ()))
