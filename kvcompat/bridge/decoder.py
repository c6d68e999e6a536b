"""The way into the bridge: the call of a model's decoder."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from kvcompat.bridge import dispatch, links, state
from kvcompat.bridge.attention import AttentionLink
from kvcompat.bridge.call import HostForward
from kvcompat.bridge.calls import hooks, old_meanings, padding, positional
from kvcompat.bridge.context import as_host, head_mask
from kvcompat.bridge.detect import effects, untouched
from kvcompat.bridge.detect.convention import OLD_CATEGORIES, STOCK, warn_of_other_base
from kvcompat.bridge.detect.survey import NO_ATTENTION, Survey, survey
from kvcompat.bridge.families import Family
from kvcompat.bridge.run import eviction, other_decoders, user_decoder
from kvcompat.bridge.state import by_keyword
from kvcompat.bridge.stock import constructors, old_rope
from kvcompat.dating.dates import Date
from kvcompat.dating.functions import named
from kvcompat.dating.origin import is_users_class, users_function, users_method
from kvcompat.eviction.bounded import BoundedCache
from kvcompat.eviction.call import is_traceable
from kvcompat.host.attention import takeover, under
from kvcompat.host.cache import given_cache
from kvcompat.host.compiler import constant_for_module, is_compiling, outside_graph
from kvcompat.host.modules import kept
from kvcompat.legacy import scaling
from kvcompat.ops.masks import positions_from
from kvcompat.patching import journal, process


def install(family: Family) -> None:
    cls = family.decoder_class
    host = HostForward(family, cls.forward)
    if not users_method(cls, "forward"):
        journal.wrap(cls, "forward", lambda original: _forward(host))
    journal.set(cls, "_call_impl", _call(host, vars(cls).get("_call_impl", nn.Module._call_impl)))


def _forward(host: HostForward) -> Callable[..., Any]:
    """The stock forward, which leaves alone every call that needs no translation."""
    family, original = host.family, host.function

    @constant_for_module
    def is_old(decoder: Any) -> bool:
        caller = state.date_for(decoder)
        if caller.is_old or (found := look_at(family, decoder, caller)).is_translated:
            return True
        for module in (*found.stack, *found.attentions):  # an earlier call's links would break the graph
            if isinstance(link := vars(module).get(links.CallLink.attribute), links.CallLink):
                link.remove()
        return False

    def run(decoder: Any, /, *args: Any, **kwargs: Any) -> Any:
        caller = state.date_for(decoder)
        args, kwargs = positional.updated(family, "decoder", host.parameters, decoder, decoder, args, kwargs)
        arguments, found = named(host.parameters, args, kwargs), look_at(family, decoder, caller)
        if not found.is_translated and (mask := padding.covering_cache(arguments)) is not None:
            args, kwargs = (), (arguments := {**arguments, "attention_mask": mask})
        if caller.is_old and (mask := old_meanings.mask_for(family, decoder, arguments, caller)) is not None:
            args, kwargs = (), (arguments := {**arguments, "attention_mask": mask})
        if (heads := head_mask.get()) is not None:
            arguments["head_mask"] = heads
        if family.counts_by_mask(caller) and (positions := _by_mask(family, arguments)) is not None:
            args, kwargs = (), (arguments := {**arguments, "position_ids": positions})
        arranged = host.under(found.stack_settings, {}) if found.stack_settings else host
        if caller.is_old or found.is_translated:
            old_rope.refuse_rounded_tables(family, decoder, arguments, found.release or caller.last)
        if caller.is_old and not found.is_translated:
            window = old_meanings.window_for(family, decoder, arguments, caller)
            arranged = arranged.under(window, old_rope.parts_for(family, decoder, found.attentions, caller))
        if found.is_translated and found.is_legacy:
            arranged = arranged.under({}, old_rope.parts_beside_tuples(family, decoder, found))
        if found.is_translated or dispatch.is_needed_for(family, decoder, arguments, caller):
            translate = partial(dispatch.translate, arranged, decoder, arguments, found)
            return effects.checked(family, decoder, found.patches, translate) if found.patches else translate()
        return as_host(arranged.function, decoder, *args, **kwargs)

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not process.is_installed:
            return original(self, *args, **kwargs)
        if takeover.call is not None:
            return under(None, forward, self, *args, **kwargs)
        if not is_compiling():
            return by_keyword(run, self, *args, **kwargs)
        cache = given_cache(arguments := named(host.parameters, args, kwargs))
        if is_traceable(cache, arguments):
            return eviction.step(host, self, arguments, cache.architecture)
        if is_old(self) or not dispatch.is_traceable(cache):
            return outside_graph(run)(self, *args, **kwargs)
        return original(self, *args, **kwargs)

    return forward


def _by_mask(family: Family, arguments: dict[str, Any]) -> torch.Tensor | None:
    """The positions of a call that names none."""
    mask, ids = arguments.get("attention_mask"), arguments.get("input_ids")
    if arguments.get("position_ids") is not None or mask is None or mask.dim() != 2:
        return None
    queries = arguments["inputs_embeds"].shape[1] if ids is None else ids.shape[-1]
    return positions_from(mask, family.pad_position)[:, -queries:]


def _call(host: HostForward, original: Callable[..., Any]) -> Callable[..., Any]:
    """`decoder(...)`, which is still reached when the user has replaced its forward."""

    @constant_for_module
    def has_users_forward(decoder: Any) -> bool:
        return users_function(decoder.forward) is not None

    @constant_for_module
    def has_own_layer_loop(decoder: Any) -> bool:
        """Whether it is a decoder of the user's, written for the host, that only derives from the stock one."""
        own = look_at(host.family, decoder, state.date_for(decoder)).decoder
        is_current = own is not None and own.category not in OLD_CATEGORIES and not own.delegates
        return is_current and host.family.uses_registry and is_users_class(type(decoder))

    def translate(decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        found, call = look_at(host.family, decoder, state.date_for(decoder)), partial(original, decoder)
        if found.decoder is None or found.decoder.category not in OLD_CATEGORIES:
            return call(*args, **kwargs)
        dispatch.refuse_budget(decoder, given_cache(kwargs), None if found.decoder.delegates else found.decoder.source)
        return user_decoder.run(host, call, decoder, found, args, kwargs)

    def _call_impl(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (self._forward_pre_hooks_with_kwargs or self._forward_hooks_with_kwargs) and not is_compiling():
            kwargs = hooks.as_expected(self, kwargs)
        if not has_users_forward(self):
            return original(self, *args, **kwargs)
        if takeover.call is not None:
            return under(None, _call_impl, self, *args, **kwargs)
        if isinstance(given_cache(kwargs), BoundedCache) and has_own_layer_loop(self):
            return other_decoders.run(original, self, args, kwargs)
        return (outside_graph(translate) if is_compiling() else translate)(self, args, kwargs)

    return _call_impl


def look_at(family: Family, decoder: Any, caller: Date) -> Survey:
    """Survey a model, and bring its links up to date: old code may have come, or gone, since the last call."""
    config, record, is_bridged = decoder.config, state.bridged(decoder), state.is_bridged(decoder, caller)
    plain = None if caller.is_old or (record and record.has_links) else untouched.attentions(family, decoder)
    if plain is not None and untouched.is_cleared(family, config, is_bridged):
        return Survey(plain, [STOCK] * len(plain), caller, stack=family.layers(decoder))
    constructors.bring_up_to_date(family, decoder, caller)
    found = survey(family, decoder, caller)
    if plain is not None and found.is_stock and not found.is_translated and found.decoder is None:
        untouched.clear(family, config, is_bridged)
    record = state.bridge(decoder) if found.is_translated else record
    if record is None:
        return found
    record.is_legacy = found.is_legacy
    if not (found.is_translated or record.has_links):
        return found
    record.has_links = found.is_translated
    for layer in found.layers:
        links.refresh(layer)
    for module, convention in zip(found.attentions, found.conventions, strict=True):
        if module is NO_ATTENTION or not (found.is_translated or AttentionLink.attribute in vars(module)):
            continue
        link, outside = AttentionLink.attach(module), convention if found.is_translated else None
        if link.outside != outside:
            links.refresh(module)
            if "config" not in vars(module):
                kept(module)["config"] = config
            if outside:
                scaling.refuse_unscaled(module, config, outside.release)
            link.outside = outside
            if not record.has_warned and convention.category in OLD_CATEGORIES and convention.place:
                record.has_warned = warn_of_other_base(module, decoder.config)
    return found
