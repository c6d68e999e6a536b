"""The way into the bridge: the call of a model's stack of layers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from kvcompat import history
from kvcompat.bridge import bounded_run, cache_run, host_run, links, own_decoder, positional, state, stock, tuple_run
from kvcompat.bridge.attention import AttentionLink
from kvcompat.bridge.call import Call, HostForward, Result, option
from kvcompat.bridge.dialect import OLD_KINDS, Kind, stock_release, warn_of_other_base
from kvcompat.bridge.families.base import Family
from kvcompat.bridge.layout import check_depth
from kvcompat.bridge.lending import Lending, meaning_of
from kvcompat.bridge.ownership import Loan, calls_for_pairs
from kvcompat.bridge.step import as_host
from kvcompat.bridge.survey import Survey, survey
from kvcompat.caches.pairs import PairCache
from kvcompat.errors import CompatError
from kvcompat.host.cache import HAS_LAYERS, Cache, given_cache, is_plain, without_cache
from kvcompat.host.compiler import constant_when_compiled, is_compiling
from kvcompat.host.version import RELEASE, has
from kvcompat.introspection.functions import named
from kvcompat.introspection.origin import users_function, users_method
from kvcompat.journal import journal
from kvcompat.legacy import backends
from kvcompat.legacy.cache import subclasses
from kvcompat.process import process
from kvcompat.release import Release, before


def restore(family: Family) -> None:
    cls = family.decoder_class
    host = HostForward(family, cls.forward)
    if not users_method(cls, "forward"):
        journal.wrap(cls, "forward", lambda original: _forward(host))
    journal.wrap(cls, "_call_impl", partial(_call, host))


def _forward(host: HostForward) -> Callable[..., Any]:
    """The stock forward, which leaves alone every call that needs no translation."""
    family, original = host.family, host.function

    @constant_when_compiled
    def is_translated(decoder: Any) -> bool:
        return look_at(family, decoder).is_translated

    def translate_afresh(decoder: Any, arguments: dict[str, Any]) -> Any:
        return _translate(host, decoder, arguments, look_at(family, decoder))

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not process.is_installed:
            return original(self, *args, **kwargs)
        args, kwargs = positional.updated(family, family.decoder_order, host.parameters, self, self, args, kwargs)
        arguments = named(host.parameters, args, kwargs)
        if is_compiling():
            if is_translated(self) or _needs_translation(family, self, arguments):
                return torch.compiler.disable(translate_afresh)(self, arguments)
            return original(self, *args, **kwargs)
        if (found := look_at(family, self)).is_translated or _needs_translation(family, self, arguments):
            return _translate(host, self, arguments, found)
        return as_host(original, self, *args, **kwargs)

    return forward


def _call(host: HostForward, original: Callable[..., Any]) -> Callable[..., Any]:
    """`decoder(...)`, which is still reached when the user has replaced its forward."""

    @constant_when_compiled
    def has_own_forward(decoder: Any) -> bool:
        return users_function(decoder.forward) is not None

    def translate(decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        found, call = look_at(host.family, decoder), partial(original, decoder)
        if found.decoder is None or found.decoder.kind not in OLD_KINDS:
            return call(*args, **kwargs)
        _refuse_budget(decoder, given_cache(kwargs), None if found.decoder.delegates else found.decoder.source)
        return own_decoder.run(host, call, decoder, found, args, kwargs)

    def _call_impl(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not has_own_forward(self):
            return original(self, *args, **kwargs)
        return (torch.compiler.disable(translate) if is_compiling() else translate)(self, args, kwargs)

    return _call_impl


def look_at(family: Family, decoder: Any) -> Survey:
    """Survey a model, and bring its links up to date: old code may have come, or gone, since the last call."""
    stock.bring_up_to_date(family, decoder)
    found = survey(family, decoder)
    record = state.bridge(decoder) if found.is_translated else state.bridged(decoder)
    if record is None:
        return found
    record.is_legacy = found.is_legacy
    for layer in found.layers:
        links.refresh(layer)
    for module, dialect in zip(found.attentions, found.dialects, strict=True):
        if not found.is_translated and AttentionLink.attribute not in vars(module):
            continue
        link, outside = AttentionLink.attach(module), dialect if found.is_translated else None
        if link.outside != outside:
            links.refresh(module)
            link.outside = outside
            if not record.has_warned and dialect.kind in OLD_KINDS and dialect.place:
                record.has_warned = warn_of_other_base(module, decoder.config)
    return found


def _needs_translation(family: Family, decoder: Any, arguments: dict[str, Any]) -> bool:
    """For a model with no old code."""
    cache = given_cache(arguments)
    if bounded_run.is_for(decoder, cache) or calls_for_pairs(family, decoder, cache):
        return True
    if not isinstance(cache, Cache):
        return False
    if _release_of_cache(family, decoder, cache):
        return True
    return state.is_bridged(decoder) and _needs_old_attention(decoder, arguments) and is_plain(cache)


def _release_of_cache(family: Family, decoder: Any, cache: Any) -> Release | None:
    """For the user's own, old class, which may return other keys than the host sizes its mask for."""
    if not isinstance(cache, Cache) or family.host_speaks_tuples or is_compiling():
        return None
    sizes_itself = any(users_method(type(cache), name) for name in ("update", "get_usable_length"))
    if not sizes_itself or not subclasses.is_old(type(cache)):
        return None
    first, written_for = family.milestones, state.written_for(decoder)
    if written_for and first.takes_cache <= written_for:
        return min(written_for, RELEASE)
    is_early = subclasses.takes_tables(cache.__class__)
    if not (HAS_LAYERS or state.is_bridged(decoder) or (is_early and has(first.rotates_rows))):
        return None
    return min(max(before(first.cache_position if is_early else first.no_present), first.takes_cache), RELEASE)


def _own_release(family: Family, decoder: Any, found: Survey) -> Release | None:
    """The user's attention may evict, or keep state on its cache, even if it is written for the installed release."""
    takes_cache = not family.host_speaks_tuples and any(it.kind is Kind.HOST and it.keyword for it in found.dialects)
    return RELEASE if takes_cache and backends.of(decoder.config) in ("eager", "sdpa") else None


def _needs_old_attention(decoder: Any, arguments: dict[str, Any]) -> bool:
    """Old code masks heads, and reads attention weights without asking for a backend that can give them."""
    wants_weights = backends.of(decoder.config) != "eager" and option(decoder, arguments, "output_attentions", False)
    return wants_weights or arguments.get("head_mask") is not None


def _refuse_budget(decoder: Any, cache: Any, source: str | None) -> None:
    if source and bounded_run.is_for(decoder, cache):
        raise CompatError(
            f"A {type(cache).__name__} needs the stock forward, which {source} replaces. Use one of them."
        )


def _translate(host: HostForward, decoder: Any, arguments: dict[str, Any], found: Survey) -> Any:
    given = given_cache(arguments)
    if bounded_run.is_for(decoder, given):
        _refuse_budget(decoder, given, next((it.source for it in found.layers.values() if it.keyword), None))
        return bounded_run.run(host, decoder, arguments, found)
    if not found.is_translated and (
        release := _release_of_cache(host.family, decoder, given) or _own_release(host.family, decoder, found)
    ):
        found = found.as_of(release)
    call = Call(host, decoder, arguments)
    if found.is_translated and not found.is_legacy:
        lending = Lending(call, found, given)
        is_needed = call.use_cache or lending.loan is None or lending.seen
        result, settle = (
            cache_run.run(call, found, lending.working() if is_needed else None, lending.seen),
            lending.settle,
        )
    else:
        loan = Loan(given, meaning_of(host.family, decoder, found), host.family, call.fits)
        check_depth(len(loan.start), len(found.attentions))
        result, settle = _run(call, found, loan.start), loan.settle  # type: ignore[assignment]

    fields = without_cache(result.outputs)
    fields[host.cache_keyword] = settle(result.cache) if call.use_cache else None
    if result.attentions is not None:
        fields["attentions"] = result.attentions
    state.bridge(decoder)
    outputs = type(result.outputs)(**fields)  # built anew, since the order of a tuple follows that of assignment
    return outputs if option(decoder, arguments, "return_dict", True) else outputs.to_tuple()


def _run(call: Call, found: Survey, cache: PairCache) -> Result:
    # Up to 4.34 nothing can be put between the model and torch's checkpointing, but those releases speak tuples.
    is_reachable = has(history.CHECKPOINT_FUNCTION) or not call.checkpoints
    if found.is_legacy:
        if not is_reachable:
            return host_run.run_as_given(call, found, cache.slots, cache.seen, call.mask)
        return tuple_run.run(call, found, cache)
    if found.is_stock and is_reachable and _needs_old_attention(call.decoder, call.arguments):
        release = stock_release(call.family, state.written_for(call.decoder))
        for module in found.attentions:
            links.refresh(module)
        return tuple_run.run(call, found.as_of(release), cache)
    return host_run.run(call, found, cache)
