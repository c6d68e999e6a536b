"""The way into the bridge: the forward of a model's stack of layers."""

from collections.abc import Callable
from typing import Any

import torch

from kvcompat.bridge import bounded_run, host_run, links, state, tuple_run
from kvcompat.bridge.attention import AttentionLink
from kvcompat.bridge.call import Call, HostForward, Result, option
from kvcompat.bridge.dialect import Kind, stock_release, warn_of_other_base
from kvcompat.bridge.families import Family
from kvcompat.bridge.layout import check_depth
from kvcompat.bridge.ownership import Loan, calls_for_pairs, meaning_for
from kvcompat.bridge.survey import Survey, survey
from kvcompat.caches.pairs import PairCache
from kvcompat.host.cache import Cache, given_cache, is_plain, without_cache
from kvcompat.host.compiler import constant_when_compiled, is_compiling
from kvcompat.host.version import HAS_CHECKPOINT_FUNCTION
from kvcompat.process import process


def wrap(family: Family, original: Callable[..., Any]) -> Callable[..., Any]:
    """A forward for the family's decoder class, which leaves alone every call that needs no translation."""
    host = HostForward(family, original)

    @constant_when_compiled
    def is_legacy(decoder: Any) -> bool:
        return look_at(family, decoder).is_legacy

    def translate_afresh(decoder: Any, arguments: dict[str, Any]) -> Any:
        return _translate(host, decoder, arguments, look_at(family, decoder))

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not process.is_installed:
            return original(self, *args, **kwargs)
        arguments = {**dict(zip(host.parameters, args, strict=False)), **kwargs}
        if is_compiling():
            if is_legacy(self) or _needs_translation(family, self, arguments):
                return torch.compiler.disable(translate_afresh)(self, arguments)
        elif (found := look_at(family, self)).is_legacy or _needs_translation(family, self, arguments):
            return _translate(host, self, arguments, found)
        return original(self, *args, **kwargs)

    return forward


def look_at(family: Family, decoder: Any) -> Survey:
    """Survey a model, and bring its links up to date: old code may have come, or gone, since the last call."""
    found = survey(family, decoder)
    record = state.bridge(decoder) if found.is_legacy else state.bridged(decoder)
    if record is None:
        return found
    record.is_legacy = found.is_legacy
    for module, dialect in zip(found.attentions, found.dialects, strict=True):
        if not found.is_legacy and AttentionLink.attribute not in vars(module):
            continue
        link, outside = AttentionLink.attach(module), (family, dialect) if found.is_legacy else None
        if link.outside != outside:
            links.refresh(module)
            link.outside = outside
            if not record.has_warned and dialect.kind is Kind.TUPLE:
                record.has_warned = warn_of_other_base(module, decoder.config)
    return found


def _needs_translation(family: Family, decoder: Any, arguments: dict[str, Any]) -> bool:
    """For a model with no old attention."""
    cache = given_cache(arguments)
    if bounded_run.is_for(decoder, cache) or calls_for_pairs(family, decoder, cache):
        return True
    is_callers = isinstance(cache, Cache) and state.is_bridged(decoder)
    return is_callers and _needs_old_attention(decoder, arguments) and is_plain(cache)


def _needs_old_attention(decoder: Any, arguments: dict[str, Any]) -> bool:
    """Old code masks heads, and reads attention weights without asking for a backend that can give them."""
    backend = getattr(decoder.config, "_attn_implementation", None) or "eager"
    wants_weights = backend != "eager" and option(decoder, arguments, "output_attentions", False)
    return wants_weights or arguments.get("head_mask") is not None


def _translate(host: HostForward, decoder: Any, arguments: dict[str, Any], found: Survey) -> Any:
    if bounded_run.is_for(decoder, given_cache(arguments)):
        return bounded_run.run(host, decoder, arguments, found)
    call = Call(host, decoder, arguments)
    loan = Loan(given_cache(arguments), meaning_for(host.family, decoder, found.is_legacy), host.family, call.fits)
    check_depth(len(loan.start), len(found.attentions))
    result = _run(call, found, loan.start)

    fields = without_cache(result.outputs)
    fields[host.cache_keyword] = loan.settle(result.cache) if call.use_cache else None
    if result.attentions is not None:
        fields["attentions"] = result.attentions
    state.bridge(decoder)
    outputs = type(result.outputs)(**fields)  # built anew, since the order of a tuple follows that of assignment
    return outputs if option(decoder, arguments, "return_dict", True) else outputs.to_tuple()


def _run(call: Call, found: Survey, cache: PairCache) -> Result:
    # Up to 4.34 nothing can be put between the model and torch's checkpointing, but those releases speak tuples.
    is_reachable = HAS_CHECKPOINT_FUNCTION or not call.checkpoints
    if found.is_legacy:
        if found.runs_natively or not is_reachable:
            return host_run.run_as_given(call, found, cache.slots, cache.seen, call.mask)
        return tuple_run.run(call, found, cache)
    if found.is_stock and is_reachable and _needs_old_attention(call.decoder, call.arguments):
        release = stock_release(call.family, state.written_for(call.decoder))
        for module in found.attentions:
            links.refresh(module)
        return tuple_run.run(call, found.as_tuples(release), cache)
    return host_run.run(call, found, cache)
