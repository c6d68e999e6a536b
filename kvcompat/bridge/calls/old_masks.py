"""The mask in the form that old attention expects."""

from dataclasses import replace
from typing import Any

import torch

from kvcompat import history
from kvcompat.bridge.calls import user_masks
from kvcompat.bridge.detect.convention import Category, Convention
from kvcompat.bridge.families import Family
from kvcompat.bridge.run.step import LayerCall, Step
from kvcompat.host import capabilities
from kvcompat.host.modules import backend_of
from kvcompat.host.version import RELEASE
from kvcompat.legacy import causal_masks
from kvcompat.ops import masks


def with_pairs(step: Step, call: LayerCall, mask: torch.Tensor | None, hidden: torch.Tensor) -> Any:
    """For attention that takes its own pair."""
    family, convention, config = step.family, call.convention, step.decoder.config
    if mask is not None and mask.dim() == 4:
        return family.in_form(as_additive(mask, hidden), convention.release, config)
    if family.applies_causality and not convention.uses_sdpa and convention.release < history.CAUSAL_MASK_FOR_ALL:
        return None if mask is None else masks.expand_mask(mask, step.decoder.dtype, 1)
    flat = _unpadded(hidden, call.stored) if mask is None else mask
    if built := user_masks.early(step, flat, hidden, call.stored, call.window):
        return built[0]
    return _causal_mask(family, config, flat, hidden, call.stored, convention, call.window)


def with_cache(step: Step, call: LayerCall, mask: Any, hidden: torch.Tensor, arguments: dict[str, Any]) -> Any:
    """For attention that takes a Cache."""
    family, convention, (batch, queries) = step.family, call.convention, hidden.shape[:2]
    if built := _users_mask(step, call, mask, hidden):
        return built[0]
    capacity = causal_masks.static_width(call.past)
    if mask is not None and mask.dim() == 4:
        whole = as_additive(mask, hidden)
    else:
        stored = call.stored if mask is None else mask.shape[1] - queries
        window = call.window and call.window + (step.caller.release in history.WIDER_WINDOW)
        if not (capacity or convention.picks_mask_rows or arguments.get("alibi") is not None):
            backend = backend_of(step.decoder.config)
            is_fused = not step.output_attentions and step.head_mask is None
            if "flash" in backend and "flash" in convention.backends and (is_fused or not convention.delegates):
                return mask if masks.is_padded(mask) else None
            # With nothing to hide, no mask also fits however many keys the attention ends up with.
            expects_cut = capabilities.needs_exact_mask and convention.release < history.EXACT_MASK
            hands_on = len(convention.backends) > 1 and queries == 1 and expects_cut
            skips = (backend == "sdpa" and is_fused and "sdpa" in convention.backends) or (
                hands_on and not convention.delegates
            )
            if skips and masks.sdpa_needs_none(mask, queries, stored, window):
                return None
        columns = masks.columns_after(stored, hidden)
        whole = masks.by_columns(mask, columns, batch, capacity or stored + queries, hidden.dtype, window)
        whole = family.with_bias(whole, arguments, step.decoder.config)
    whole = family.in_form(whole, convention.release, step.decoder.config)
    if not convention.picks_mask_rows:
        return whole
    if queries == 1 and not whole.is_cpu:  # as many rows as it had then, since reading the position would wait
        return whole.expand(-1, -1, max(step.reach, step.decoder.config.max_position_embeddings), -1)
    return with_all_rows(whole, arguments["cache_position"])


def _causal_mask(
    family: Family,
    config: Any,
    flat: Any,
    hidden: torch.Tensor,
    stored: int,
    convention: Convention,
    window: int | None,
) -> Any:
    mask = family.causal_mask(flat, hidden, stored, convention.release, window)
    return None if mask is None else family.in_form(mask, convention.release, config)


def from_hosts(
    family: Family, config: Any, mask: Any, hidden: torch.Tensor, stored: int, convention: Convention
) -> Any:
    """A mask that the host has built for its backend, which may be None or flat, as old attention expects it."""
    queries, backend = hidden.shape[1], backend_of(config)
    if mask is not None and mask.dim() == 4:
        if family.host_takes_tuples:
            return mask
        mask = family.additive(mask, hidden.dtype, RELEASE, config)
        return family.in_form(as_additive(mask, hidden)[:, :, :queries], convention.release, config)
    takes_flat = convention.category is not Category.TUPLE and "flash" in backend and "flash" in convention.backends
    if takes_flat or (mask is None and backend == "eager"):
        return mask
    flat = _unpadded(hidden, stored) if mask is None else mask
    return _causal_mask(family, config, flat, hidden, stored, convention, None)


def within_window(mask: Any, stored: int, window: int | None) -> Any:
    """What a layer that slid by itself made of the model's additive mask."""
    if window is None or getattr(mask, "ndim", 0) != 4:
        return mask
    queries, keys = mask.shape[-2:]
    age = torch.arange(stored, stored + queries, device=mask.device)[:, None] - torch.arange(keys, device=mask.device)
    return mask.masked_fill(age >= window, torch.finfo(mask.dtype).min)


def _users_mask(step: Step, call: LayerCall, mask: Any, hidden: torch.Tensor) -> tuple[Any] | None:
    """The user's builder is asked once for each window, before any layer has added to the cache."""
    if not step.mask_builders:
        return None
    if "own_masks" not in step.prepared:
        windows = {it.window for calls in step.calls.values() for it in calls}
        step.prepared["own_masks"] = {it: _ask(step, replace(call, window=it), mask, hidden) for it in windows}
    return step.prepared["own_masks"][call.window]


def _ask(step: Step, call: LayerCall, mask: Any, hidden: torch.Tensor) -> tuple[Any] | None:
    known = {
        **dict.fromkeys(("input_tensor", "input_embeds", "inputs_embeds"), hidden),
        **dict.fromkeys(("past_key_values", "cache"), call.past),
        "config": step.decoder.config,
        "attention_mask": mask,
        "cache_position": step.cache_position,
        "position_ids": step.positions,
        "past_seen_tokens": call.stored,
        "current_length": call.stored + hidden.shape[1],
        "sequence_length": hidden.shape[1],
        "target_length": call.stored + hidden.shape[1],
        "batch_size": len(hidden),
        "dtype": hidden.dtype,
        "min_dtype": torch.finfo(hidden.dtype).min,
        "device": hidden.device,
        "use_cache": step.use_cache,
        "output_attentions": step.output_attentions,
    }
    built = user_masks.later(step, known, call.window)
    if built is None and (mask is None or mask.dim() == 2):
        flat = _unpadded(hidden, call.stored) if mask is None else mask
        built = user_masks.early(step, flat, hidden, call.stored, call.window)
    if built and step.family.slid_in_layers(call.convention.release):
        built = (within_window(built[0], call.stored, call.window),)
    return built


def with_all_rows(mask: torch.Tensor, cache_position: torch.Tensor) -> torch.Tensor:
    """4.38's attention finds its rows by `cache_position`."""
    rows = int(cache_position[-1]) + 1
    if mask.shape[2] == 1:
        return mask.expand(-1, -1, rows, -1)
    return torch.nn.functional.pad(mask, (0, 0, max(rows - mask.shape[2], 0), 0))


def as_additive(mask: torch.Tensor, hidden: torch.Tensor) -> torch.Tensor:
    if mask.dtype == torch.bool:
        return masks.additive(~mask, hidden.dtype)
    is_additive = mask.is_floating_point() and mask.max() <= 0
    return mask if is_additive or mask.min() < 0 else masks.additive(mask == 0, hidden.dtype)


def _unpadded(hidden: torch.Tensor, stored: int) -> torch.Tensor:
    return hidden.new_ones(len(hidden), stored + hidden.shape[1], dtype=torch.bool)
