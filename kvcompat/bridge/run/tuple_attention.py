"""Run a model whose old code takes each layer's own slot, and returns the new one."""

import torch

from kvcompat.bridge.attention import AttentionLink
from kvcompat.bridge.call import DecoderCall, DecoderResult
from kvcompat.bridge.calls import padding
from kvcompat.bridge.detect.convention import Category
from kvcompat.bridge.detect.survey import Survey
from kvcompat.bridge.run import old_layers
from kvcompat.bridge.run.step import LayerCall
from kvcompat.caches.pairs import PairCache, Slot, length_of
from kvcompat.errors import CompatError


def run(call: DecoderCall, found: Survey, cache: PairCache) -> DecoderResult:
    slots, seen = cache.slots or [None] * len(found.attentions), cache.seen
    links = [AttentionLink.attach(module) for module in found.attentions]
    layer_calls = _layer_calls(call, found, links, slots, seen)
    result = old_layers.run(call, found, layer_calls, length_of(slots[0]), seen)
    presents = [layer_call.present for layer_call in layer_calls] if call.use_cache else []
    if any(present is None for present in presents):
        raise CompatError("A layer did not call its attention, so the cache would have a gap. Pass use_cache=False.")
    for link, present in zip(links, presents, strict=False):
        link.keeps_usual_layout = call.layout.holds(present)
    result.cache = call.grown(presents, seen)
    return result


def _layer_calls(
    call: DecoderCall, found: Survey, links: list[AttentionLink], slots: list[Slot], seen: int
) -> list[LayerCall]:
    """Everything that can be checked is checked here, before any attention has changed its state."""
    layout, layer_calls, masks = call.layout, [], {}
    is_filled = any(slot is not None for slot in slots)
    for index, (link, convention, slot) in enumerate(zip(links, found.conventions, slots, strict=True)):
        is_stock = convention.category is Category.STOCK and not found.layers
        needs_usual_layout = is_stock or slot is None or link.keeps_usual_layout
        if is_filled and needs_usual_layout and not layout.holds(slot, layout.stock_heads if is_stock else None):
            raise layout.mismatch(slot, index)
        stored = layout.stored(slot)
        if stored not in masks:
            masks[stored] = _layer_mask(call, stored, seen)
        layer_calls.append(LayerCall(index, convention, slot, stored, masks[stored], found.windows[index]))
    return layer_calls


def _layer_mask(call: DecoderCall, stored: int, seen: int) -> torch.Tensor | None:
    mask = call.mask
    if mask is None:
        return None
    old_layers.check_mask(call, mask)
    if mask.dim() == 4 and mask.shape[-1] != stored + call.queries:
        raise padding.misfit(mask, stored, call.queries)
    if mask.dim() == 2 and call.queries == 1 and mask.shape[1] == seen + 1:
        # Attention that evicted from a padded batch got the whole mask, and may know which columns it kept.
        fitted = padding.fit(mask, stored, 1)
        return mask if fitted is None else fitted
    return call.fitted_mask(stored)
