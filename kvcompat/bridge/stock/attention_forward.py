"""Stock attention that is called the old way: by old code around it, or by the bridge in a model that has such code."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from kvcompat import history
from kvcompat.bridge.calls import signatures
from kvcompat.bridge.calls.signatures import PAST
from kvcompat.bridge.context import as_host, current_step, hosting
from kvcompat.bridge.detect import parts, ranges
from kvcompat.bridge.families import Family, kernels
from kvcompat.bridge.families.host_attention import eager, extras_among, flattened, rotary_of
from kvcompat.bridge.links import is_linked
from kvcompat.dating.callers import module_caller
from kvcompat.dating.dates import Date
from kvcompat.dating.functions import takes_any_keyword
from kvcompat.dating.origin import users_method
from kvcompat.dating.register import date_of_frame
from kvcompat.history.releases import Release
from kvcompat.host.attention import takeover
from kvcompat.host.cache import CACHE_KEYWORDS, acts_as_cache, find_keyword, without_cache
from kvcompat.host.compiler import is_compiling, is_tracing, outside_graph
from kvcompat.host.modules import backend_of, index_of
from kvcompat.host.version import RELEASE
from kvcompat.legacy import attention, causal_masks
from kvcompat.legacy.calls import OldCall, call_in, old_call
from kvcompat.ops import masks
from kvcompat.ops.masks import columns_after

_HEAD_MASKS = "head_mask", "layer_head_mask"
_DROPPED = {*_HEAD_MASKS, "cache_position", "alibi", "padding_mask", "key_value_states", "output_attentions"}


def wrap(family: Family, cls: type, original: Callable[..., Any]) -> Callable[..., Any]:
    parameters = inspect.signature(original).parameters
    takes_others = takes_any_keyword(original)
    keyword = find_keyword(parameters) or CACHE_KEYWORDS[0]

    def by_host(module: Any, hidden: torch.Tensor, given: dict[str, Any]) -> Any:
        given = signatures.spelled(with_angles(family, module, hidden, given), keyword)
        taken = (name for name in given if name in parameters or (takes_others and name not in _DROPPED))
        return as_host(original, module, hidden, **{name: given[name] for name in taken})

    def old(module: Any, context: OldCall, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if cls is not family.attention_class and users_method(family.attention_class, "forward"):
            return family.attention_class.forward(module, *args, **kwargs)  # written before there were subclasses
        release, values = context.release, (*args, *kwargs.values())
        is_pair = not signatures.takes_cache(family, release) and not any(acts_as_cache(it) for it in values)
        release = release if is_pair else max(release, family.milestones.takes_cache)
        given = signatures.by_name(("hidden_states", *signatures.order(family, "attention", release)), args, kwargs)
        if is_pair or isinstance(given[PAST], tuple | list):
            context = context if is_pair else context._replace(release=family.plain_release)
            return call_in(context, _with_pair, family, module, given)
        return _with_cache(family, by_host, module, release, given)

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not family.uses_registry and (call := takeover.call) is not None and call.forward is not None:
            return call.forward(self, *args, **kwargs)
        if is_tracing():
            return (outside_graph(forward) if is_linked(self) else original)(self, *args, **kwargs)
        if (context := old_call.get()) is not None:
            return old(self, context, args, kwargs)
        if not (hosting.get() or is_compiling()) and (caller := module_caller()):
            given = signatures.by_name(tuple(parameters)[1:], args, kwargs)
            if (release := ranges.of_call(family, args, kwargs, given, date_of_frame(caller))) < RELEASE:
                context = OldCall(release, given["hidden_states"].device, {})
                return call_in(context, old, self, context, args, kwargs)
        return original(self, *args, **kwargs)

    return forward


def stored_in(family: Family, past: Any, module: Any, release: Release, hidden: torch.Tensor) -> int:
    """How many keys precede the new ones in this attention's layer."""
    if not acts_as_cache(past):
        return attention.stored_in(family.from_attention(past, len(hidden), release))
    is_early = release < family.milestones.cache_position
    return causal_masks.stored(past, index_of(module) or 0, hidden.shape[1], is_early)


def with_angles(family: Family, module: Any, hidden: torch.Tensor, given: dict[str, Any]) -> dict[str, Any]:
    if given.get("position_embeddings") is not None or "position_embeddings" not in family.passed_keywords:
        return given
    if (rotary := rotary_of(family, module)) is not None:
        return {**given, "position_embeddings": rotary(hidden, given["position_ids"])}
    step = current_step.get()
    from_host = step.from_host.get(module, {}) if step else {}
    return {
        **given,
        "position_embeddings": family.angles_without_module(module, hidden, given["position_ids"], from_host),
    }


def _with_pair(family: Family, module: Any, given: dict[str, Any]) -> Any:
    """For releases with tuples that had sdpa, whose models left causality to it where they could."""
    hidden, past = given.pop("hidden_states"), given[PAST]
    call, backend = old_call.get(), backend_of(getattr(module, "config", None))
    assert call is not None
    if given.get("attention_mask") is None and backend != "eager" and call.release >= history.BACKEND_CLASSES.first:
        stored = attention.stored_in(family.from_attention(past, len(hidden), call.release))
        given["attention_mask"] = masks.make_causal_mask(hidden.shape[:2], hidden.dtype, hidden.device, stored)
    results = family.forward(module, hidden, **signatures.spelled(given, family.past_keyword))
    return family.nested(results, call.release)


def _over_hosts(step: Any, module: Any, given: dict[str, Any]) -> dict[str, Any]:
    """With what the host's layer has passed, and old code could not know of."""
    from_host = without_cache(step.from_host.get(module, {}))
    return {name: value for name, value in from_host.items() if name != "hidden_states"} | given


def _with_cache(family: Family, by_host: Any, module: Any, release: Release, given: dict[str, Any]) -> Any:
    hidden, cache, backend = (
        given.pop("hidden_states"),
        given[PAST],
        backend_of(config := getattr(module, "config", None)),
    )
    mask: Any = given.get("attention_mask")
    queries = hidden.shape[1]
    stored = stored_in(family, cache, module, release, hidden)
    columns = columns_after(stored, hidden) if given.get("cache_position") is None else given["cache_position"]
    if given.get("position_ids") is None and family.rotary_class:
        given["position_ids"] = columns[None]
    is_whole = isinstance(mask, torch.Tensor) and mask.dim() == 4
    if is_whole and mask.shape[2] > queries:  # 4.38's square
        mask = mask[:, :, columns]

    wants_weights, is_fused = bool(given.get("output_attentions")), backend == "sdpa" or "flash" in backend
    needs_eager = (wants_weights and is_fused) or any(given.get(name) is not None for name in _HEAD_MASKS)
    needs_eager |= backend == "eager" and given.get("alibi") is not None  # which it added on top of the mask's
    is_renewed = family.renews_attention(release) and not parts.in_attention(family, module, Date(release, release))
    if (step := current_step.get()) and step.follows_host and (is_renewed or not family.is_plain(config)):
        results = by_host(eager(module) if needs_eager else module, hidden, _over_hosts(step, module, given))
    elif not needs_eager and (is_renewed or not (is_fused or backend == "eager")):
        if is_whole and not causal_masks.static_width(cache) and not family.shares_cache:
            mask = mask[..., : stored + queries]
        results = by_host(module, hidden, {**given, "attention_mask": mask})
    else:
        window = family.window(config, index_of(module) or 0)
        fused = family.has_fused_forward and is_fused and not needs_eager
        kernel = backend if fused and kernels.replaces_flash(family.modeling, module) else "sdpa" if fused else "eager"
        if "flash" in kernel and not is_whole:
            pass
        elif is_whole:
            mask = family.additive(mask, hidden.dtype, release, config)
        elif (is_fused or mask is not None) and not (fused and masks.sdpa_needs_none(mask, queries, stored, window)):
            mask = masks.by_columns(
                mask, columns_after(stored, hidden), len(hidden), stored + queries, hidden.dtype, window
            )
        elif mask is not None:
            mask = None
        later = {"cache_position": columns} if release >= family.milestones.cache_position else {}
        past = None if cache is None else attention.CacheLayer(cache, index_of(module), stored, later)
        given = {
            **dict.fromkeys(family.keywords),
            **given,
            "attention_mask": mask,
            PAST: past,
            "backend": "sdpa" if is_whole and fused else kernel,
        }
        results = family.forward(module, hidden, **signatures.spelled(given, family.past_keyword))
    results = flattened(results)
    is_told = wants_weights or release >= family.milestones.no_present or "output_attentions" not in family.keywords
    weights = signatures.weights_among(results[: len(results) - family.extra_results]) if is_told else None
    usual = signatures.attention_results(family, release, results[0], weights, cache)
    return family.nested((*usual, *extras_among(family, results)), release)
