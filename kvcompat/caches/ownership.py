"""Whoever made a cache decides whether it changes. It is changed last, so a failed call changes nothing."""

from collections.abc import Callable
from typing import Any

from kvcompat.caches import tuples
from kvcompat.caches.forms import slots_of
from kvcompat.caches.pairs import Line, Ownership, PairCache, is_pair, length_of
from kvcompat.dating.callers import is_step_of_generate
from kvcompat.dating.dates import UNDATED, Date
from kvcompat.errors import CompatError
from kvcompat.history.releases import Release, before, spell
from kvcompat.host.cache import Cache, is_plain, slides, write_pairs


def ownership_for(caller: Date, change: Release) -> Ownership | None:
    """`change` is the first release in which the model returned a Cache."""
    return Ownership.VALUE if caller.is_before(change) else None if caller.may_be_before(change) else Ownership.IN_PLACE


class CallersCache:
    """A caller's cache, for the length of one call."""

    def __init__(
        self,
        given: Any,
        ownership: Ownership | None,
        change: Release,
        fits: Callable[[PairCache], bool],
        insists: bool = False,
        is_opaque: bool = False,
        caller: Date = UNDATED,
    ) -> None:
        """`fits` says whether the rest of the call makes sense with a cache of that length.

        A caller that `insists` has named the cache as only current code does, so its `ownership` beats the cache's own.
        An opaque cache is one that pairs cannot stand in for. The model gets it as it is.
        """
        self.given, self.is_opaque, self.got_tuples = given, is_opaque, caller.is_before(change)
        self._fork: PairCache | None = None
        #: What the call starts from. It may be the caller's own object, so it is only to be read.
        self.start = given if isinstance(given, PairCache) else PairCache(() if is_opaque else slots_of(given))
        if not isinstance(given, PairCache):
            by_form = Ownership.IN_PLACE if isinstance(given, Cache) else Ownership.VALUE
            self.ownership = ownership if given is None else by_form
            return
        self.ownership = ownership if insists else given.ownership or ownership
        if given.line is not None and given.is_stale:
            latest = given.line.latest
            if self.ownership is None:
                if fits(self.start) == fits(latest):
                    raise CompatError(_ambiguous(change))
                self.ownership = Ownership.IN_PLACE if fits(latest) else Ownership.VALUE
            if self.ownership is Ownership.IN_PLACE:
                self.start = latest

    def working(self) -> Any:
        """The object for code that updates a Cache: the caller's own, unless that has to stay as it is."""
        given = self.given
        if self.is_opaque or (self.ownership is Ownership.IN_PLACE and (self.start is given or is_plain(given))):
            return given
        self._fork = self.start.fork()
        return self._fork

    def settle(self, result: PairCache | None) -> Any:
        """What the caller gets back."""
        given = self.given
        if self.is_opaque or result is None:
            return given if self._fork is None else self._fork
        if self._fork is not None:
            self._fork.take_over(result)
            result = self._fork
        if isinstance(given, PairCache):
            given.ownership = self.ownership
            if self.ownership is Ownership.IN_PLACE:
                given.line = None
                given.take_over(result)
                return given.exported()
            if self.ownership is None:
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
            pairs, seen = [(slot[0], slot[1]) for slot in slots], result.evicted + length_of(slots[0])
            write_pairs(given, pairs, seen, keeps_lists=True)
            return given
        result.ownership = self.ownership
        is_tuple = (
            self.got_tuples and self.ownership is Ownership.VALUE and not (slides(result) or is_step_of_generate())
        )
        return tuples.returned(result.slots) if is_tuple else result.exported()


def _ambiguous(changed_in: Release) -> str:
    last = spell(before(changed_in))
    return (
        f"This cache has already been through the model. Up to transformers {last} that left it as it was, and "
        f"from {spell(changed_in)} it is updated in place. Say which your code expects: "
        f'kvcompat.patch(model, written_for="{last}") or written_for="{spell(changed_in)}".'
    )
