"""Run a model whose old code takes a Cache, which it updates by itself."""

from typing import Any

import torch

from kvcompat.bridge.call import DecoderCall, DecoderResult
from kvcompat.bridge.calls import padding
from kvcompat.bridge.detect.survey import Survey
from kvcompat.bridge.run import old_layers
from kvcompat.bridge.run.step import LayerCall
from kvcompat.caches.pairs import PairCache
from kvcompat.errors import CompatError
from kvcompat.host.cache import Cache, DynamicCache, has_slid_at, read_pairs
from kvcompat.legacy import causal_masks
from kvcompat.legacy.cache.lengths import limit
from kvcompat.ops.masks import columns_after, positions_from


def run(call: DecoderCall, found: Survey, cache: Any, seen: int) -> DecoderResult:
    """`cache` is None for a call that neither reads nor writes one."""
    assert found.release is not None
    is_early = found.release < call.family.milestones.cache_position
    is_dynamic = isinstance(cache, PairCache) or type(cache) is DynamicCache
    if is_early and not is_dynamic and found.is_stock:  # the user's attention may take positions beyond the limit
        _keep_within_limit(call, cache)
    first = causal_masks.stored(cache, 0, call.queries, is_early)
    layer_calls, masks = [], {}
    for index, convention in enumerate(found.conventions):
        stored = causal_masks.stored(cache, index, call.queries, is_early) if is_dynamic else first
        key = stored, convention.slices_mask, has_slid_at(cache, index)
        if key not in masks:
            masks[key] = _layer_mask(call, cache, *key)
        layer_calls.append(LayerCall(index, convention, cache, stored, masks[key], found.windows[index]))

    first = int(cache.get_seq_length()) if has_slid_at(cache, 0) else first
    columns = call.columns_by_mask() if call.cache_position is None else call.cache_position
    if columns is None or call.family.counts_stored(found.release):
        columns = columns_after(first, call.tokens)
    result = old_layers.run(call, found, layer_calls, first, seen, columns)
    returned = layer_calls[-1].present  # old models handed back what their last layer did
    if returned is not None and returned is not cache and call.use_cache:
        result.cache = returned
    elif is_dynamic and call.use_cache:
        after = read_pairs(cache)
        if len(after) < len(layer_calls) or None in after:
            _refuse_unseen_cache(found, after)
        result.cache = None if None in after or not after else call.grown(after, seen)
    return result


def _refuse_unseen_cache(found: Survey, after: list[Any]) -> None:
    """Attention that was given the cache may leave it alone, as in a pass that only scores the prompt."""
    for index, convention in enumerate(found.conventions):
        is_given = convention.keyword or (convention.delegates and convention.takes_any_keyword)
        if not is_given and (index >= len(after) or after[index] is None):
            raise CompatError(
                f"{convention.source} does not take the cache, so later steps would not see these tokens. Give it a "
                "past_key_value parameter and call that cache's update, or pass use_cache=False."
            )


def _keep_within_limit(call: DecoderCall, cache: Any) -> None:
    """Early `generate` cut the mask to what a cache can hold, and then counted the positions from it."""
    most = limit(cache) if isinstance(cache, Cache) else None
    if not most or call.positions is None or call.queries >= most:
        return
    is_beyond = call.positions.max() >= most  # the end of stock attention's rotary tables
    if call.mask is None and is_beyond:  # later `generate` drops a mask of ones
        call.mask = call.unpadded(most)
    if getattr(call.mask, "ndim", 0) == 2 and (is_beyond or call.mask.shape[1] > most):
        call.mask, call.has_flat_mask = call.mask[:, -most:], True
        call.positions = positions_from(call.mask)[:, -call.queries :]


def _layer_mask(call: DecoderCall, cache: Any, stored: int, is_sliced: bool, has_slid: bool) -> torch.Tensor | None:
    mask = call.mask
    if isinstance(mask, dict):  # `generate` builds them for a static cache
        mask = next(iter(mask.values())) if len(mask) == 1 else mask
    if mask is None:
        return None
    old_layers.check_mask(call, mask)
    if mask.dim() == 4 or causal_masks.static_width(cache):
        return mask
    if has_slid:
        return mask[:, -stored - call.queries :]
    if call.queries == 1 and mask.shape[1] > stored + 1:
        # Attention that evicted got the whole mask, and cut it or knew which columns it had kept.
        fitted = None if is_sliced else padding.fit(mask, stored, 1)
        return mask if fitted is None else fitted
    return call.fitted_mask(stored)
