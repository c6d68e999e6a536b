"""A stock layer that is called by anything but its stock model: an old model forward, or a script."""

from collections.abc import Callable, Container
from functools import partial
from typing import Any

import torch

from kvcompat import history
from kvcompat.bridge import links, state
from kvcompat.bridge.attention import AttentionLink
from kvcompat.bridge.calls import old_masks, signatures
from kvcompat.bridge.calls.signatures import PAST
from kvcompat.bridge.context import as_host, current_step, hosting
from kvcompat.bridge.detect import ranges
from kvcompat.bridge.detect.convention import OLD_CATEGORIES, STOCK, Category, Convention, convention_of
from kvcompat.bridge.detect.survey import NO_ATTENTION, attention_of, users_forwards
from kvcompat.bridge.families import Family
from kvcompat.bridge.run.step import LayerCall, Step
from kvcompat.bridge.stock.attention_forward import stored_in, with_angles
from kvcompat.dating.bytecode import takes_tuple
from kvcompat.dating.callers import module_caller
from kvcompat.dating.dates import UNDATED
from kvcompat.dating.functions import parameter_names
from kvcompat.dating.origin import users_method
from kvcompat.dating.register import date_of_frame, date_of_function
from kvcompat.errors import CompatError
from kvcompat.history.releases import Release
from kvcompat.host.cache import CACHE_KEYWORDS, acts_as_cache, find_keyword
from kvcompat.host.compiler import is_compiling, is_tracing, outside_graph
from kvcompat.host.version import RELEASE, VERSION
from kvcompat.legacy.calls import OldCall, old_call
from kvcompat.legacy.layers import wrap_method
from kvcompat.ops.masks import columns_after
from kvcompat.patching import journal

_installed: set[type] = set()
_FOR_ATTENTION = {*CACHE_KEYWORDS, "attention_mask", "use_cache", "head_mask", "layer_head_mask"}


def install(family: Family, cls: Any) -> None:
    """For the layer class, or for another that a hybrid has among its layers."""
    if users_method(cls, "forward") or cls in _installed:
        return
    _installed.add(cls)
    journal.on_undo(_installed.clear)
    wrap_method(cls, "forward", partial(_forward, family))


def _forward(family: Family, original: Callable[..., Any]) -> Callable[..., Any]:
    parameters = parameter_names(original)

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_tracing():
            return (outside_graph(forward) if links.is_linked(family.held_attention(self)) else original)(
                self, *args, **kwargs
            )
        if (hosting.get() and old_call.get() is None) or is_compiling():
            return original(self, *args, **kwargs)
        attention, context = attention_of(family, self), old_call.get()
        patched, caller = _written_for(family, attention), None if context else module_caller()
        convention, date = (
            _convention(family, attention, patched),
            date_of_frame(caller, patched) if caller else UNDATED,
        )
        given = signatures.by_name(parameters, args, kwargs)
        release = context.release if context else ranges.of_call(family, args, kwargs, given, date, convention)
        if (step := current_step.get()) and step.follows_host and self in step.from_host:
            return _along_host(family, original, self, step, given, release)
        if release < RELEASE:
            order = signatures.order(family, "layer", release)
            given = signatures.by_name(("hidden_states", *order), args, kwargs)
        is_old = release < RELEASE or context or convention.category in OLD_CATEGORIES
        if is_old and attention is NO_ATTENTION:
            results = _renamed(family, original, self, given, release)
        elif is_old and given.get("encoder_hidden_states") is None:
            is_exact = bool(
                context or (caller and (date.is_old or date.release or family.takes_boolean_mask(convention.release)))
            )
            results = _relay(family, original, self, given, release, convention, is_exact)
        else:
            results = original(self, *args, **kwargs)
        if not (caller and isinstance(results, torch.Tensor)):
            return results
        change = family.milestones.bare_layer
        wants_tuple = takes_tuple(caller) if date.straddles(change) else date.is_before(change)
        return (results,) if wants_tuple else results

    return forward


def _along_host(
    family: Family, original: Callable[..., Any], layer: Any, step: Step, given: dict[str, Any], release: Release
) -> Any:
    """A layer that has old hooks or wrappers gets the host's arguments back, with any changes that those have made."""
    hidden, attention = given.pop("hidden_states"), attention_of(family, layer)
    from_host = signatures.by_name((), (), step.from_host[layer])
    arguments = {name: given.get(name, value) for name, value in from_host.items() if name != "hidden_states"}
    call = step.calls[layer][0]
    if attention is not NO_ATTENTION:
        AttentionLink.attach(attention)
        step.calls[attention] = [call]
    keyword = find_keyword(step.from_host[layer]) or signatures.keyword(family, RELEASE, "layer")
    results = step.for_host[layer] = as_host(original, layer, hidden, **signatures.spelled(arguments, keyword))
    hidden = results if isinstance(results, torch.Tensor) else results[0]
    weights, present = [call.weights] * step.output_attentions, [given[PAST]] * step.use_cache
    return signatures.layer_results(family, release, hidden, weights, present)


def _renamed(family: Family, original: Callable[..., Any], layer: Any, given: dict[str, Any], release: Release) -> Any:
    """For a layer that has no attention."""
    hidden, present = given.pop("hidden_states"), [given[PAST]] * bool(given.get("use_cache"))
    results = as_host(original, layer, hidden, **_for_host(family, given, parameter_names(original)))
    hidden = results if isinstance(results, torch.Tensor) else results[0]
    return signatures.layer_results(family, release, hidden, [None] * bool(given.get("output_attentions")), present)


def _for_host(family: Family, given: dict[str, Any], names: Container[str]) -> dict[str, Any]:
    spelled = signatures.spelled(given, signatures.keyword(family, RELEASE, "layer"))
    return {name: value for name, value in spelled.items() if name in names and name != "output_attentions"}


def _written_for(family: Family, attention: Any) -> Release | None:
    """A layer does not know its model, but they share a config."""
    config = getattr(attention, "config", None)
    decoders = (module for module in list(state.touched) if isinstance(module, family.decoder_class))
    return next((state.written_for(decoder) for decoder in decoders if decoder.config is config), None)


def _convention(family: Family, attention: Any, patched: Release | None) -> Convention:
    link = vars(attention).get(AttentionLink.attribute)
    known = link.outside if isinstance(link, AttentionLink) else None
    (forward,) = users_forwards(family, [attention])
    if forward is None:
        return known if known and not known.parameters else STOCK
    date = date_of_function(forward, patched)
    found = convention_of(family, attention, forward, date, is_bridged=date.is_old or known is not None)
    return known if known and found.category is Category.STOCK else found


def _relay(
    family: Family,
    original: Callable[..., Any],
    layer: Any,
    given: dict[str, Any],
    release: Release,
    convention: Convention,
    is_exact: bool,
) -> Any:
    """The host runs the layer with no cache, and the attention gets the caller's arguments instead.

    Unless `is_exact`, the mask may be the host's, caught on its way into a layer.
    """
    attention, hidden, past = attention_of(family, layer), given.pop("hidden_states"), given[PAST]
    if convention.category is Category.STOCK:
        convention = convention._replace(release=signatures.fitting(family, release, past))
    takes_cache = signatures.takes_cache(family, convention.release)
    if past is not None and acts_as_cache(past) != takes_cache:
        raise CompatError(
            f"{convention.source} takes {'a Cache' if takes_cache else 'its own (key, value) pair'}, but its layer was "
            f"given a {type(past).__name__}. Call the model rather than its layers, and call kvcompat.install() "
            "before anything wraps the model's forward."
        )
    use_cache, wants_weights = bool(given.get("use_cache")), bool(given.get("output_attentions"))
    outer_step = current_step.get()
    if given.get("output_router_logits") and release < RELEASE and outer_step is None:
        raise CompatError(f"A layer of transformers {VERSION} does not return router logits. Ask the model for them.")
    given = _completed(family, attention, hidden, given, convention, is_exact, release)
    given |= {"use_cache": use_cache, "output_attentions": wants_weights}
    usual = signatures.attention_keywords(family, convention.release)
    if convention.release >= history.PASSES_KEYWORDS:
        usual = usual.union(given.keys() - {*signatures.order(family, "layer", release), *family.keywords})
    outer = old_call.get() or OldCall(release, hidden.device, {})
    context = outer._replace(release=convention.release, device=hidden.device)
    accepted = convention.accepted(given, usual, signatures.keyword(family, convention.release))
    call = LayerCall(0, convention, past, arguments=(context, accepted))
    AttentionLink.attach(attention)
    links.refresh(attention)
    step = Step(family, None, None, {attention: [call]}, None, None, use_cache, wants_weights)
    # Only a layer with more than attention in it, such as a recurrent part, has a use for the cache and the mask.
    others = _for_host(family, given, family.layer_keywords - (set() if family.shares_cache else _FOR_ATTENTION))
    needed = dict.fromkeys(family.layer_keywords & {"attention_mask", "alibi", "position_bias"})
    needed |= {name: given.get("position_embeddings") for name in family.layer_keywords if "_embeddings" in name}
    results = step.run(original, layer, hidden, **needed | others)
    if outer_step is not None:
        outer_step.for_host[layer] = results
    hidden = results if isinstance(results, torch.Tensor) else results[0]
    weights, present = [call.weights] * wants_weights, [past if takes_cache else call.present] * use_cache
    return signatures.layer_results(family, release, hidden, weights, present)


def _completed(
    family: Family,
    attention: Any,
    hidden: torch.Tensor,
    given: dict[str, Any],
    convention: Convention,
    is_exact: bool,
    release: Release,
) -> dict[str, Any]:
    """With what the attention needs and the caller left out."""
    given = {**dict.fromkeys(family.keywords), **given}
    takes_cache = signatures.takes_cache(family, convention.release)
    stored = stored_in(family, given[PAST], attention, convention.release, hidden)
    columns = columns_after(stored, hidden) if given.get("cache_position") is None else given["cache_position"]
    if takes_cache:
        given["cache_position"] = columns
    if given.get("position_ids") is None and family.rotary_class:
        given["position_ids"] = columns[None]
    window = family.window(config := getattr(attention, "config", None), getattr(attention, "layer_idx", None) or 0)
    if (angles := given.pop(f"position_embeddings_{'local' if window else 'global'}", None)) is not None:
        given = {name: it for name, it in given.items() if not name.startswith("position_embeddings")}
        given["position_embeddings"] = angles
    if convention.release >= family.milestones.no_present:
        given = with_angles(family, attention, hidden, given)
    if family.slid_in_layers(release) and release < RELEASE and is_exact:
        given["attention_mask"] = old_masks.within_window(given["attention_mask"], stored, window)
    if is_exact or (takes_cache and convention.category is Category.STOCK):
        return given
    mask = old_masks.from_hosts(family, config, given["attention_mask"], hidden, stored, convention)
    if getattr(mask, "ndim", 0) == 4 and not family.host_takes_tuples:
        mask = mask[..., : stored + hidden.shape[1]]
    if convention.picks_mask_rows and mask is not None:
        mask = old_masks.with_all_rows(mask, given["cache_position"])
    return {**given, "attention_mask": mask}
