"""Run a model whose attention is tuple-era.

The host runs the layers as if there were no cache, which every release does alike. Each attention module gets its
slot, mask and positions from the step instead.
"""

from collections import defaultdict

import torch

from kvcompat.bridge import padding
from kvcompat.bridge.attention import AttentionLink
from kvcompat.bridge.call import Call, Result
from kvcompat.bridge.dialect import Kind
from kvcompat.bridge.links import CheckpointLink
from kvcompat.bridge.step import LayerCall, Step
from kvcompat.bridge.survey import Survey
from kvcompat.caches.pairs import PairCache, Slot, length_of
from kvcompat.errors import CompatError


def run(call: Call, found: Survey, cache: PairCache) -> Result:
    slots, seen = cache.slots or [None] * len(found.attentions), cache.seen
    layer_calls = _layer_calls(call, found, slots, seen)
    by_module = defaultdict(list)
    for module, layer_call in zip(found.attentions, layer_calls, strict=True):
        by_module[module].append(layer_call)
    if call.positions is None:
        call.positions = call.family.default_positions(call.mask, length_of(slots[0]), call.tokens)
    call.positions = call.positions.reshape(-1, call.queries).long()
    step = Step(
        call.family,
        call.decoder,
        call.layout,
        dict(by_module),
        call.positions.clone(),  # old code writes into it
        call.arguments.pop("head_mask", None),
        call.use_cache,
        call.output_attentions,
    )
    if call.checkpoints:
        for owner in (call.decoder, *call.family.layers(call.decoder)):
            if CheckpointLink.attribute in vars(owner):
                CheckpointLink.attach(owner)

    # Someone else's checkpointing replays a layer from the host's own arguments, so they keep the padding.
    host_mask = call.mask[:, -call.queries :] if call.has_flat_mask else call.unpadded()
    outputs = step.run(call.run_host, None, attention_mask=host_mask, use_cache=False, output_attentions=False)

    presents = [layer_call.present for layer_call in layer_calls] if call.use_cache else []
    if any(present is None for present in presents):
        raise CompatError("A layer did not call its attention, so the cache would have a gap. Pass use_cache=False.")
    for module, present in zip(found.attentions, presents, strict=False):
        AttentionLink.attach(module).keeps_usual_layout = call.layout.holds(present)
    weights = tuple(layer_call.weights for layer_call in layer_calls) if call.output_attentions else None
    return Result(outputs, call.grown(presents, seen), weights)


def _layer_calls(call: Call, found: Survey, slots: list[Slot], seen: int) -> list[LayerCall]:
    """Everything that can be checked is checked here, before any attention has changed its state."""
    config, layout, layer_calls, masks = call.decoder.config, call.layout, [], {}
    is_filled = any(slot is not None for slot in slots)
    for index, (module, dialect, slot) in enumerate(zip(found.attentions, found.dialects, slots, strict=True)):
        link, is_stock = AttentionLink.attach(module), dialect.kind is Kind.STOCK
        needs_usual_layout = is_stock or slot is None or link.keeps_usual_layout
        if is_filled and needs_usual_layout and not layout.holds(slot, layout.stock_heads if is_stock else None):
            raise layout.mismatch(slot, index)
        stored = layout.stored(slot)
        if stored not in masks:
            masks[stored] = _layer_mask(call, stored, seen)
        layer_calls.append(LayerCall(index, dialect, slot, stored, masks[stored], call.family.window(config, index)))
    return layer_calls


def _layer_mask(call: Call, stored: int, seen: int) -> torch.Tensor | None:
    mask = call.mask
    if mask is None:
        return None
    if not isinstance(mask, torch.Tensor) or mask.dim() not in (2, 4) or len(mask) not in (1, call.batch):
        raise CompatError(f"Tuple-era attention needs an attention_mask of shape [{call.batch}, tokens], or a 4-D one.")
    if mask.dim() == 4 and mask.shape[-1] != stored + call.queries:
        raise padding.misfit(mask, stored, call.queries)
    if mask.dim() == 2 and call.queries == 1 and mask.shape[1] == seen + 1:
        # Attention that evicted from a padded batch got the whole mask, and may know which columns it kept.
        fitted = padding.fit(mask, stored, 1)
        return mask if fitted is None else fitted
    return call.fitted_mask(stored)
