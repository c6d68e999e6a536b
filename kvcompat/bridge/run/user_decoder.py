"""Call the user's forward on a decoder as its own release did."""

from collections.abc import Callable
from typing import Any

from transformers.utils import ModelOutput

from kvcompat import history
from kvcompat.bridge import state
from kvcompat.bridge.call import DecoderCall, HostForward
from kvcompat.bridge.calls import signatures
from kvcompat.bridge.calls.shapes import check_depth
from kvcompat.bridge.calls.signatures import PAST
from kvcompat.bridge.detect.convention import Convention
from kvcompat.bridge.detect.survey import Survey
from kvcompat.bridge.links import CheckpointLink
from kvcompat.bridge.ownership import take_for_update
from kvcompat.bridge.run.step import context_for
from kvcompat.caches.forms import is_pairs, slots_of
from kvcompat.caches.ownership import CallersCache
from kvcompat.caches.pairs import Ownership
from kvcompat.errors import CompatError
from kvcompat.history.families import first_returning_cache
from kvcompat.host.cache import Cache, find_keyword, given_cache, is_plain, without_cache
from kvcompat.host.outputs import as_asked
from kvcompat.legacy.calls import call_in

_OPTIONS = {"use_cache", "output_attentions", "output_hidden_states", "return_dict", "cache_position"}


def _accepted(host: HostForward, convention: Convention, given: dict[str, Any]) -> dict[str, Any]:
    usual = set(signatures.order(host.family, "decoder", convention.release))
    passes_all = convention.release >= history.PASSES_KEYWORDS or convention.delegates
    accepted = convention.accepted(given, frozenset(usual.union(given) if passes_all else usual), "past_key_values")
    lost = given.keys() - accepted.keys() - _OPTIONS - {PAST}
    for name in lost.intersection(host.parameters) - {"position_ids"}:
        if given[name] is not None:
            raise CompatError(f"{convention.source} takes no {name}, so that argument would be lost. Leave it out.")
    return accepted


def run(
    host: HostForward, forward: Callable[..., Any], decoder: Any, found: Survey, args: Any, kwargs: dict[str, Any]
) -> Any:
    family, convention = host.family, found.decoder
    assert convention is not None
    if convention.delegates:  # the stock forward, which it calls, sees to the rest
        given = signatures.by_name((), (), kwargs)
        if convention.release < first_returning_cache(family.name):
            state.bridge(decoder)
        return forward(
            *args,
            **_accepted(host, convention, {name: it for name, it in given.items() if it is not None or name != PAST}),
        )
    order = signatures.order(family, "decoder", convention.release)
    arguments = signatures.spelled(signatures.by_name(order, args, kwargs), "past_key_values")
    call = DecoderCall(host, decoder, arguments)
    callers_cache = take_for_update(call, found, given_cache(arguments))
    seen = callers_cache.start.seen
    given = {**without_cache(arguments), PAST: _in_form(call, convention, callers_cache)}
    if "return_dict" in convention.parameters:
        given["return_dict"] = True
    if call.cache_position is None and (counted := call.columns_by_mask()) is not None:
        given["cache_position"] = counted
    if call.checkpoints:
        CheckpointLink.attach_within(decoder, found.stack)
    outputs = call_in(
        context_for(decoder, convention.release, call.tokens.device), forward, **_accepted(host, convention, given)
    )
    if not isinstance(outputs, ModelOutput):
        return outputs
    returned = given_cache(outputs)
    if returned and not callers_cache.is_opaque and (is_pairs(returned) or is_plain(returned)):
        slots = slots_of(returned)
        check_depth(len(slots), len(found.attentions))
        outputs[find_keyword(outputs.keys())] = callers_cache.settle(call.grown(slots, seen))
    return as_asked(decoder, arguments, outputs)


def _in_form(call: DecoderCall, convention: Convention, callers_cache: CallersCache) -> Any:
    """Up to the release that stopped converting them, a forward got tuples where its caller had no Cache in mind."""
    first = call.family.milestones
    if callers_cache.is_opaque:
        if not signatures.takes_cache(call.family, convention.release):
            slots_of(callers_cache.given)  # refuses it
        return callers_cache.given
    is_value = callers_cache.ownership is Ownership.VALUE or not isinstance(callers_cache.given, Cache)
    if convention.release < first.takes_cache or (convention.release < first.returns_cache and is_value):
        return tuple(callers_cache.start.slots) or None
    return None if callers_cache.given is None else callers_cache.working()
