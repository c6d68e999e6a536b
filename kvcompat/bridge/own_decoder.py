"""Call the user's forward on a stack of layers as its own release did."""

from collections.abc import Callable
from typing import Any

from transformers.utils import ModelOutput

from kvcompat import history
from kvcompat.bridge import conventions, state
from kvcompat.bridge.call import Call, HostForward, as_asked
from kvcompat.bridge.conventions import PAST
from kvcompat.bridge.dialect import Dialect
from kvcompat.bridge.layout import check_depth
from kvcompat.bridge.lending import Lending
from kvcompat.bridge.links import CheckpointLink
from kvcompat.bridge.step import context_for
from kvcompat.bridge.survey import Survey
from kvcompat.caches.forms import is_pairs, slots_of
from kvcompat.caches.pairs import Meaning
from kvcompat.errors import CompatError
from kvcompat.host.cache import Cache, find_keyword, given_cache, is_plain, without_cache
from kvcompat.legacy.calls import speak

_OPTIONS = {"use_cache", "output_attentions", "output_hidden_states", "return_dict", "cache_position"}


def _accepted(host: HostForward, dialect: Dialect, given: dict[str, Any]) -> dict[str, Any]:
    usual = set(conventions.order(host.family, host.family.decoder_order, dialect.release))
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
        given = conventions.by_name((), (), kwargs)
        if dialect.release < family.milestones.returns_cache:
            state.bridge(decoder)
        return forward(
            *args,
            **_accepted(host, dialect, {name: it for name, it in given.items() if it is not None or name != PAST}),
        )
    order = conventions.order(family, family.decoder_order, dialect.release)
    arguments = conventions.spelled(conventions.by_name(order, args, kwargs), "past_key_values")
    call = Call(host, decoder, arguments)
    lending = Lending(call, found, given_cache(arguments))
    given = {**without_cache(arguments), PAST: _in_form(call, dialect, lending)}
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
    if returned and lending.loan is not None and (is_pairs(returned) or is_plain(returned)):
        slots = slots_of(returned)
        check_depth(len(slots), len(found.attentions))
        outputs[find_keyword(outputs.keys())] = lending.settle(call.grown(slots, lending.seen))
    return as_asked(decoder, arguments, outputs)


def _in_form(call: Call, dialect: Dialect, lending: Lending) -> Any:
    """Up to the release that stopped converting them, a forward got tuples where its caller had no Cache in mind."""
    loan, first = lending.loan, call.family.milestones
    if loan is None:
        if not conventions.takes_cache(call.family, dialect.release):
            slots_of(lending.given)  # refuses it
        return lending.given
    is_value = loan.meaning is Meaning.VALUE or not isinstance(lending.given, Cache)
    if dialect.release < first.takes_cache or (dialect.release < first.returns_cache and is_value):
        return tuple(loan.start.slots) or None
    return None if lending.given is None else lending.working()
