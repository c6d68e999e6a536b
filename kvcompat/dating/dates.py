"""The releases that a module can have been written for."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from kvcompat.errors import CompatError
from kvcompat.history import defaults
from kvcompat.history.releases import NEVER, OLDEST, Lifetime, Release, before, spell

T = TypeVar("T")


@dataclass(frozen=True)
class Date:
    first: Release = OLDEST
    last: Release = NEVER
    #: Whether the range ends before the host.
    is_old: bool = False
    #: Whether `written_for` gave it.
    is_stated: bool = False
    module: str = "this code"
    source: str = "no date and no evidence"
    #: What was passed over on the way, and why.
    notes: tuple[str, ...] = ()

    @property
    def release(self) -> Release | None:
        """The one release, if it is known."""
        return self.first if self.first == self.last != NEVER else None

    def is_before(self, change: Release) -> bool:
        return self.last < change

    def may_be_before(self, change: Release) -> bool:
        """True of undated code too. It is for repairs that change nothing in code which works."""
        return self.first < change

    def straddles(self, change: Release) -> bool:
        return self.is_old and self.first < change <= self.last

    def clamp(self, release: Release) -> Release:
        """The nearest release in the range."""
        return min(max(release, self.first), self.last)

    def means_old(self, change: Release, subject: str) -> bool:
        """For a call whose two meanings differ. `subject` completes "transformers 5.0 changed ..."."""
        if self.straddles(change):
            raise self.doubt(change, subject)
        return self.is_before(change)

    def agreed(self, settings: Iterable[str], outcome: Callable[[Release], T], subject: str) -> T:
        """What a call comes to in every release of the range. It depends on these rows of the table of defaults."""
        return self.agreed_across((it for name in settings for it in defaults.changes(name)), outcome, subject)

    def agreed_across(self, changes: Iterable[Release], outcome: Callable[[Release], T], subject: str) -> T:
        latest = outcome(self.last)
        for change in sorted(set(filter(self.straddles, changes)), reverse=True):
            if outcome(before(change)) != latest:
                raise self.doubt(change, subject)
        return latest

    def default(self, setting: str, subject: str) -> Any:
        """For a call that any change of it would show in."""
        return self.agreed([setting], partial(defaults.default, setting), subject)

    def is_unsure_of(self, setting: str) -> bool:
        return any(map(self.straddles, defaults.changes(setting)))

    def doubt(self, change: Release, subject: str) -> CompatError:
        package = self.module.partition(".")[0]
        return CompatError(
            f"transformers {spell(change)} changed {subject}, and {self.module} may have been written before that or "
            f"after: its date is {self}. Name its release, as in "
            f'kvcompat.install(written_for={{"{package}": "{spell(before(change))}"}}).'
        )

    def __str__(self) -> str:
        if self.is_old or self.release:
            return f"{spell_range(Lifetime(self.first, self.last))} ({self.source})"
        return f"current ({self.source})"


def spell_range(releases: Lifetime) -> str:
    first, last = releases
    if last == NEVER:
        return f"{spell(first)} or later"
    if first == last:
        return spell(first)
    return f"{spell(last)} or earlier" if first <= OLDEST else f"{spell(first)} to {spell(last)}"


UNDATED = Date()
#: Of transformers itself, and of a call that can only be meant for the host.
CURRENT = Date(NEVER, source="the call is the host's own")
