"""The releases that a package's own code allows."""

import os
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

from kvcompat.dating.dates import spell_range
from kvcompat.dating.evidence.sources import SourceFile
from kvcompat.dating.evidence.uses import Reach, Use
from kvcompat.history.releases import ALWAYS, NEVER, OLDEST, Lifetime, Release


class Clue(NamedTuple):
    use: Use
    file: str

    def __str__(self) -> str:
        verb = "imports" if self.use.is_import else "uses"
        return f"{os.path.basename(self.file)} {verb} {self.use.spelled}, of {spell_range(self.use.lifetime)}"


class Evidence:
    """Each bound is found on demand, in as few files as will settle it."""

    def __init__(self, sources: Sequence[SourceFile], package: "Evidence | None" = None) -> None:
        """With `package`, these are some of its files, and what any other defines is the code's own too."""
        self.sources = sources
        self._defines: dict[str, bool] = package._defines if package else {}
        self._all: Sequence[SourceFile] = package._all if package else sources

    def _is_own(self, use: Use) -> bool:
        name = use.own_name
        if name is not None and name not in self._defines:
            self._defines[name] = any(source.defines(name) for source in self._all)
        return name is not None and self._defines[name]

    def _extreme(self, rank: Callable[[Lifetime], tuple[int, ...]], counts: Callable[[Use], bool]) -> Clue | None:
        """The use whose lifetime ranks lowest."""
        best, bar = None, rank(ALWAYS)
        hopes = ((min(map(rank, source.candidates), default=bar), source) for source in self.sources)
        for hope, source in sorted(hopes, key=lambda pair: pair[0]):
            if hope >= bar:
                break
            for use in source.uses.found:
                if rank(use.lifetime) < bar and counts(use) and not self._is_own(use):
                    best, bar = Clue(use, source.name), rank(use.lifetime)
        return best

    def newest(self, least: Reach, imports_only: bool = False) -> Clue | None:
        """The use that came last into transformers, among those that are at least so sure to be run."""
        return self._extreme(
            lambda it: (-it.first[0], -it.first[1]), lambda use: use.reach >= least and use.is_import >= imports_only
        )

    def oldest(self, least: Reach, imports_only: bool = False) -> Clue | None:
        """The use that left it first."""
        return self._extreme(lambda it: it.last, lambda use: use.reach >= least and use.is_import >= imports_only)

    @cached_property
    def latest(self) -> Clue | None:
        """The newest use, even behind a guard."""
        return self.newest(Reach.GUARDED)

    @property
    def knows(self) -> Release:
        """The latest release that the code shows any knowledge of."""
        return self.latest.use.lifetime.first if self.latest else OLDEST

    @cached_property
    def end(self) -> Clue | None:
        """What ends its range. In code that knows of a later release, such a use is a fallback, or is never run."""
        known, is_run = self.knows, lambda use: use.reach >= Reach.CONDITIONAL
        finding = self._extreme(lambda it: it.last if it.last >= known else NEVER, is_run)
        return (
            None
            if finding is None or self._extreme(lambda it: it.last if it.last < known else NEVER, is_run)
            else finding
        )

    @cached_property
    def start(self) -> Clue | None:
        return self.newest(Reach.CONDITIONAL)


def range_of(start: Clue | None, end: Clue | None) -> Lifetime:
    last = end.use.lifetime.last if end else NEVER
    return Lifetime(min(start.use.lifetime.first, last) if start else OLDEST, last)
