"""Whoever made a cache decides whether it changes. It is changed last, so a failed call changes nothing."""

from collections.abc import Callable
from typing import Any

from kvcompat import history
from kvcompat.bridge import state
from kvcompat.bridge.families import Family
from kvcompat.bridge.survey import Survey
from kvcompat.caches.forms import is_pairs, slots_of
from kvcompat.caches.pairs import Line, Meaning, PairCache, is_pair, length_of
from kvcompat.dating.dates import Date
from kvcompat.errors import CompatError
from kvcompat.history.releases import Release, before, spell
from kvcompat.host.cache import Cache, is_plain, write_pairs
from kvcompat.host.version import has


def calls_for_pairs(family: Family, decoder: Any, cache: Any, caller: Date) -> bool:
    """Whether a model with no old attention, given this cache, is to return pairs. Other calls are the host's."""
    if isinstance(cache, PairCache) or (is_pairs(cache) and not family.host_returns_tuples):
        is_wanted = True
    elif not state.is_bridged(decoder, caller):
        return False
    elif isinstance(cache, Cache):
        is_wanted = family.host_speaks_tuples or (has(history.COPIES_GIVEN_CACHE) and is_plain(cache))
    else:
        keeps_all = caller.is_old and caller.may_predate(history.PREFILLED_LAYERS)
        is_wanted = keeps_all or caller.may_predate(family.milestones.returns_cache) or family.host_returns_tuples
    return is_wanted and not vars(decoder.config).get("add_cross_attention")


def meaning_for(caller: Date, change: Release) -> Meaning | None:
    """`change` is the first release in which the model returned a Cache."""
    return Meaning.VALUE if caller.predates(change) else None if caller.may_predate(change) else Meaning.IN_PLACE


def meaning_of(family: Family, found: Survey) -> Meaning | None:
    """What the code that calls this model expects to happen to the caches it returns, if that is known."""
    change = family.milestones.returns_cache
    if meaning := meaning_for(found.caller, change):
        return meaning
    if found.release is None:
        return Meaning.VALUE if family.host_returns_tuples else None
    return Meaning.VALUE if found.release < change else Meaning.IN_PLACE if found.earliest >= change else None


class Loan:
    """A caller's cache, for the length of one call."""

    def __init__(
        self,
        given: Any,
        meaning: Meaning | None,
        change: Release,
        fits: Callable[[PairCache], bool],
        insists: bool = False,
    ) -> None:
        """`fits` says whether the rest of the call makes sense with a cache of that length.

        A caller that `insists` has named the cache as only current code does, so its `meaning` beats the cache's own.
        """
        self.given = given
        #: What the call starts from. It may be the caller's own object, so it is only to be read.
        self.start = given if isinstance(given, PairCache) else PairCache(slots_of(given))
        if not isinstance(given, PairCache):
            by_form = Meaning.IN_PLACE if isinstance(given, Cache) else Meaning.VALUE
            self.meaning = meaning if given is None else by_form
            return
        self.meaning = meaning if insists else given.meaning or meaning
        if given.line is not None and given.is_stale:
            latest = given.line.latest
            if self.meaning is None:
                if fits(self.start) == fits(latest):
                    raise CompatError(_ambiguous(change))
                self.meaning = Meaning.IN_PLACE if fits(latest) else Meaning.VALUE
            if self.meaning is Meaning.IN_PLACE:
                self.start = latest

    def settle(self, result: PairCache) -> Any:
        """What the caller gets back."""
        given = self.given
        if isinstance(given, PairCache):
            given.meaning = self.meaning
            if self.meaning is Meaning.IN_PLACE:
                given.line = None
                given.take_over(result)
                return given.exported()
            if self.meaning is None:
                line = given.line = given.line or Line(given.turn, result)
                line.turn, line.latest = line.turn + 1, result.fork(shares_layers=True)
                result.line, result.turn = line, line.turn
            else:
                given.line = None
        elif isinstance(given, Cache):
            slots = result.slots
            if not all(map(is_pair, slots)):
                raise CompatError(
                    "This attention stores more than keys and values, which a DynamicCache cannot hold. "
                    "Pass no cache, and use the one that the model returns."
                )
            write_pairs(given, [(slot[0], slot[1]) for slot in slots], result.evicted + length_of(slots[0]))
            return given
        result.meaning = self.meaning
        return result.exported()


def _ambiguous(changed_in: Release) -> str:
    last = spell(before(changed_in))
    return (
        f"This cache has already been through the model. Up to transformers {last} that left it as it was, and "
        f"from {spell(changed_in)} it is updated in place. Say which your code expects: "
        f'kvcompat.patch(model, written_for="{last}") or written_for="{spell(changed_in)}".'
    )
