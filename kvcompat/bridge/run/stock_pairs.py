"""Run a model whose attention is in step with the host. It keeps its backend; only the cache changes form."""

from typing import Any

from kvcompat.bridge.call import DecoderCall, DecoderResult
from kvcompat.bridge.detect.survey import Survey
from kvcompat.caches.entries import shortened
from kvcompat.caches.pairs import PairCache, Slot, length_of
from kvcompat.errors import CompatError


def run(call: DecoderCall, found: Survey, cache: PairCache) -> DecoderResult:
    slots = list(map(shortened, cache.slots)) if found.is_stock else cache.slots
    stored = length_of(slots[0]) if slots else 0
    if found.is_stock:
        _check_shapes(call, slots)
    if call.positions is None and call.family.positions_follow_mask and call.mask is not None:
        call.positions = call.family.default_positions(call.mask, stored, call.tokens)
    mask = call.fitted_mask(stored)
    if mask is None and stored and call.queries > 1:  # without one, 4.42's sdpa hides the wrong keys
        mask = call.unpadded(stored)

    return run_as_given(call, found, slots, cache.seen, mask)


def run_as_given(call: DecoderCall, found: Survey, slots: list[Slot], seen: int, mask: Any) -> DecoderResult:
    needs_cache = call.use_cache or bool(slots)  # some releases ignore a cache unless they are to extend it
    given = (tuple(slots) or None) if call.family.host_takes_tuples else PairCache(slots)
    outputs = call.run_host(given if needs_cache else None, attention_mask=mask, use_cache=needs_cache)
    returned = outputs.get(call.host.cache_keyword)
    after = [] if returned is None else list(returned)
    if call.checkpoints and slots and length_of((after or given or slots)[0]) == length_of(slots[0]):
        raise CompatError(
            "A layer did not use the cache, so the result would ignore it. Turn gradient checkpointing off."
        )
    if call.use_cache and (len(after) != len(found.attentions) or any(slot is None for slot in after)):
        raise CompatError(
            "A layer's attention did not write to the cache, so later steps would not see these tokens. If it was "
            "written for an earlier transformers, name that release with kvcompat.patch(model, written_for=...)."
        )
    return DecoderResult(outputs, call.grown(after, seen, returned if isinstance(returned, PairCache) else None))


def _check_shapes(call: DecoderCall, slots: list[Slot]) -> None:
    for index, slot in enumerate(slots):
        if not call.layout.holds(slot, call.layout.stock_heads):
            raise call.layout.mismatch(slot, index)
        if length_of(slot) != length_of(slots[0]):
            raise CompatError(
                f"Layer {index} of the cache holds {length_of(slot)} tokens, and layer 0 {length_of(slots[0])}."
            )
