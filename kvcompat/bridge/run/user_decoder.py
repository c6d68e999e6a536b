"""Call the user's forward on a stack of layers as its own release did."""

from collections.abc import Callable
from typing import Any

from transformers.utils import ModelOutput

from kvcompat import history
from kvcompat.bridge import state
from kvcompat.bridge.call import Call, HostForward, as_asked
from kvcompat.bridge.calls import signatures
from kvcompat.bridge.calls.shapes import check_depth
from kvcompat.bridge.calls.signatures import PAST
from kvcompat.bridge.detect.convention import Dialect
from kvcompat.bridge.detect.survey import Survey
from kvcompat.bridge.links import CheckpointLink
from kvcompat.bridge.ownership import take_for_update
from kvcompat.bridge.run.step import context_for
from kvcompat.caches.forms import is_pairs, slots_of
from kvcompat.caches.ownership import Loan
from kvcompat.caches.pairs import Meaning
from kvcompat.errors import CompatError
from kvcompat.host.cache import Cache, find_keyword, given_cache, is_plain, without_cache
from kvcompat.legacy.calls import speak

_OPTIONS = {"use_cache", "output_attentions", "output_hidden_states", "return_dict", "cache_position"}


def _accepted(host: HostForward, dialect: Dialect, given: dict[str, Any]) -> dict[str, Any]:
    usual = set(signatures.order(host.family, host.family.decoder_order, dialect.release))
    passes_all = dialect.release >= history.PASSES_KEYWORDS or dialect.delegates
    accepted = dialect.accepted(given, frozenset(usual.union(given) if passes_all else usual), "past_key_values")
    lost = given.keys() - accepted.keys() - _OPTIONS - {PAST}
    for name in lost.intersection(host.parameters) - {"position_ids"}:
        if given[name] is not None:
            raise CompatError(f"{dialect.source} takes no {name}, so that argument would be lost. Leave it out.")
    return accepted


def run(
    host: HostForward, forward: Callable[..., Any], decoder: Any, found: Survey, args: Any, kwargs: dict[str, Any]
) -> Any:
    family, dialect = host.family, found.decoder
    assert dialect is not None
    if dialect.delegates:  # the stock forward, which it calls, sees to the rest
        given = signatures.by_name((), (), kwargs)
        if dialect.release < family.milestones.returns_cache:
            state.bridge(decoder)
        return forward(
            *args,
            **_accepted(host, dialect, {name: it for name, it in given.items() if it is not None or name != PAST}),
        )
    order = signatures.order(family, family.decoder_order, dialect.release)
    arguments = signatures.spelled(signatures.by_name(order, args, kwargs), "past_key_values")
    call = Call(host, decoder, arguments)
    loan = take_for_update(call, found, given_cache(arguments))
    seen = loan.start.seen
    given = {**without_cache(arguments), PAST: _in_form(call, dialect, loan)}
    if "return_dict" in dialect.parameters:
        given["return_dict"] = True
    if call.cache_position is None and (counted := call.slots_by_mask()) is not None:
        given["cache_position"] = counted
    if call.checkpoints:
        CheckpointLink.attach_within(decoder, family.layers(decoder))
    outputs = speak(
        context_for(decoder, dialect.release, call.tokens.device), forward, **_accepted(host, dialect, given)
    )
    if not isinstance(outputs, ModelOutput):
        return outputs
    returned = given_cache(outputs)
    if returned and not loan.is_opaque and (is_pairs(returned) or is_plain(returned)):
        slots = slots_of(returned)
        check_depth(len(slots), len(found.attentions))
        outputs[find_keyword(outputs.keys())] = loan.settle(call.grown(slots, seen))
    return as_asked(decoder, arguments, outputs)


def _in_form(call: Call, dialect: Dialect, loan: Loan) -> Any:
    """Up to the release that stopped converting them, a forward got tuples where its caller had no Cache in mind."""
    first = call.family.milestones
    if loan.is_opaque:
        if not signatures.takes_cache(call.family, dialect.release):
            slots_of(loan.given)  # refuses it
        return loan.given
    is_value = loan.meaning is Meaning.VALUE or not isinstance(loan.given, Cache)
    if dialect.release < first.takes_cache or (dialect.release < first.returns_cache and is_value):
        return tuple(loan.start.slots) or None
    return None if loan.given is None else loan.working()
