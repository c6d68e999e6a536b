"""The shapes in a cache, and whether a model can use them."""

from collections.abc import Sequence
from typing import Any

from kvcompat.bridge.families import Family
from kvcompat.caches.pairs import Slot, first_keys, is_pair
from kvcompat.errors import CompatError


class Layout:
    """The usual one for a model: keys and values of [batch, heads, tokens, size]."""

    def __init__(self, family: Family, config: Any, batch: int) -> None:
        self.heads: tuple[int, ...]
        self.batch, self.is_known = batch, family.has_known_layout
        self.heads, self.size = (family.head_counts(config), family.head_size(config)) if self.is_known else ((), 0)
        self.stock_heads = self.heads if family.repeats_stored_heads else self.heads[:1]

    def holds(self, slot: Slot, heads: Sequence[int] | None = None) -> bool:
        if not is_pair(slot):
            return False
        shape = slot[0].shape
        if len(shape) != 4 or shape[0] != self.batch:
            return False
        return not self.is_known or (
            shape == slot[1].shape and shape[1] in (heads or self.heads) and shape[3] == self.size
        )

    def stored(self, slot: Slot) -> int:
        """How many tokens a slot holds, also where old code moved them to another axis."""
        shape: Sequence[int] = getattr(first_keys(slot), "shape", (0, 0))
        if len(shape) == 4 and not (shape[1] in self.heads and shape[3] == self.size):
            if shape[2] in self.heads and shape[3] == self.size:
                return shape[0] if shape[1] == self.batch != shape[0] else shape[1]
            if shape[1] in self.heads and shape[2] == self.size:
                return shape[3]
        return shape[-2]

    def mismatch(self, slot: Slot, index: int) -> CompatError:
        heads, size = (self.heads[0], self.size) if self.is_known else ("heads", "size")
        return CompatError(
            f"Layer {index} of the cache holds {_describe(slot)}, but this model and input need keys and values of "
            f"shape [{self.batch}, {heads}, tokens, {size}] (batch, heads, tokens, head size). "
            "Pass a cache that this model made for the same batch."
        )


def check_depth(depth: int, layers: int) -> None:
    if depth and depth != layers:
        raise CompatError(
            f"The cache has {depth} layers, but the model has {layers}. "
            "Pass one (key, value) pair for each layer, or None to start afresh."
        )


def _describe(item: Any) -> str:
    if hasattr(item, "shape"):
        return str(list(item.shape))
    if isinstance(item, tuple | list):
        return f"({', '.join(map(_describe, item))})"
    return "None" if item is None else f"a {type(item).__name__}"
