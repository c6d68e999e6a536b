"""Run a model whose old code takes a Cache, which it updates by itself."""

from typing import Any

import torch

from kvcompat.bridge import padding, stepping
from kvcompat.bridge.call import Call, Result
from kvcompat.bridge.step import LayerCall
from kvcompat.bridge.survey import Survey
from kvcompat.caches.pairs import PairCache
from kvcompat.errors import CompatError
from kvcompat.host.cache import is_plain, is_sliding, plain_layer, read_pairs
from kvcompat.legacy import causal_masks
from kvcompat.legacy.cache import lists


def run(call: Call, found: Survey, cache: Any, seen: int) -> Result:
    """`cache` is None for a call that neither reads nor writes one."""
    assert found.release is not None
    is_early, config = found.release < call.family.milestones.cache_position, call.decoder.config
    is_pairs = isinstance(cache, PairCache) or is_plain(cache)
    _keep_all_tokens(cache)
    first = causal_masks.stored(cache, 0, call.queries, is_early)
    layer_calls, masks = [], {}
    for index, dialect in enumerate(found.dialects):
        stored = causal_masks.stored(cache, index, call.queries, is_early) if is_pairs else first
        key = stored, dialect.slices_mask
        if key not in masks:
            masks[key] = _layer_mask(call, cache, stored, dialect.slices_mask)
        layer_calls.append(LayerCall(index, dialect, cache, stored, masks[key], call.family.window(config, index)))

    slots = call.slots_by_mask() if call.cache_position is None else call.cache_position
    if slots is None:
        slots = torch.arange(first, first + call.queries, device=call.tokens.device)
    result = stepping.run(call, found, layer_calls, first, slots)
    if is_pairs and call.use_cache:
        after = read_pairs(cache)
        if len(after) < len(layer_calls) or None in after:
            raise CompatError(
                "A layer's attention did not write keys and values to the cache, so later steps would not see these "
                "tokens. Call the cache's update in it, or pass use_cache=False."
            )
        result.cache = call.grown(after, seen)
    return result


def _keep_all_tokens(cache: Any) -> None:
    """Old code reads whole layers, and leaves the window to the mask."""
    layers = getattr(cache, "layers", None)
    if isinstance(layers, list) and any(map(is_sliding, layers)):
        lists.check_whole(cache)
        pairs = zip(layers, read_pairs(cache), strict=True)
        layers[:] = [plain_layer(*(pair or ())) if is_sliding(layer) else layer for layer, pair in pairs]


def _layer_mask(call: Call, cache: Any, stored: int, is_sliced: bool) -> torch.Tensor | None:
    mask = call.mask
    if isinstance(mask, dict):  # `generate` builds them for a static cache
        mask = next(iter(mask.values())) if len(mask) == 1 else mask
    if mask is None:
        return None
    stepping.check_mask(call, mask)
    if mask.dim() == 4 or causal_masks.static_width(cache):
        return mask
    if call.queries == 1 and mask.shape[1] > stored + 1:
        # Attention that evicted got the whole mask, and cut it or knew which columns it had kept.
        fitted = None if is_sliced else padding.fit(mask, stored, 1)
        return mask if fitted is None else fitted
    return call.fitted_mask(stored)
