"""Give a module its date, from the first source that has one."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from kvcompat.dating import distributions
from kvcompat.dating.dates import Date
from kvcompat.dating.evidence.findings import Clue, Evidence, range_of
from kvcompat.dating.evidence.uses import Reach
from kvcompat.dating.pins import Pin
from kvcompat.dating.statements import Statements
from kvcompat.dating.units import DatedUnit
from kvcompat.errors import CompatError
from kvcompat.history.releases import NEVER, Lifetime, Release, spell


@dataclass
class Circumstances:
    """All that bears on a date, beside the module itself."""

    host: Release
    statements: Statements = field(default_factory=Statements)
    #: The modules that have given a `written_for`.
    speakers: frozenset[str] = frozenset()
    #: The pin of the project that `kvcompat run` was started in. It stands in where a module has none.
    program_pin: Pin | None = None
    #: For each folder of remote code, the release that saved its checkpoint.
    checkpoints: dict[Path, Release] = field(default_factory=dict)


def failing_import(evidence: Evidence, releases: Lifetime) -> Clue | None:
    """One that none of these releases would have let the module get past."""
    newest, oldest = evidence.newest(Reach.IMPORTED, True), evidence.oldest(Reach.IMPORTED, True)
    if newest and newest.use.lifetime.first > releases.last:
        return newest
    return oldest if oldest and oldest.use.lifetime.last < releases.first else None


class Dater:
    def __init__(
        self,
        unit: DatedUnit,
        circumstances: Circumstances,
        evidence: Callable[[], Evidence],
        pin_near: Callable[[Path], Pin | None],
    ) -> None:
        """`evidence` gives that of the unit's package, which its modules share. `pin_near` gives a folder's pin."""
        self.unit, self.known, self._evidence, self._pin_near = unit, circumstances, evidence, pin_near
        self.notes: list[str] = []
        #: The notes that the user should see without asking.
        self.warnings: list[str] = []

    def date(self, patched: Release | None = None) -> Date:
        """`patched` is the `written_for` of the model that the module calls, or is part of."""
        statements = self.known.statements
        if entry := next(filter(None, map(statements.entry_for, self.unit.names)), None):
            return self._stated(statements.named[entry], f"written_for[{entry!r}]")
        if patched and not (self.unit.distribution and self._is_ruled_out(patched, "patch's written_for")):
            return self._stated(patched, "the written_for given to patch")
        if statements.plain and not self._is_ruled_out(statements.plain, "written_for"):
            return self._stated(statements.plain, "written_for")
        return self._by_pin() or self._by_checkpoint() or self._by_evidence()

    @cached_property
    def package(self) -> Evidence:
        return self._evidence()

    @cached_property
    def own(self) -> Evidence:
        return Evidence(self.unit.own_sources(), self.package)

    @cached_property
    def requirement(self) -> Pin | None:
        return self.unit.distribution and distributions.pin_of(self.unit.distribution)

    def _made(self, releases: Lifetime, source: str, is_stated: bool = False) -> Date:
        first, last = releases
        is_old = last < self.known.host
        last = last if is_old or first == last else NEVER  # code that may be the host's is given nothing older
        return Date(first, last, is_old, is_stated, self.unit.name, source, tuple(self.notes))

    def _stated(self, release: Release, source: str) -> Date:
        return self._made(Lifetime(release, release), source, is_stated=True)

    def _objection(self, release: Release) -> object:
        """Why the module cannot have run on a release, or None."""
        pin, imported = self.requirement, self.unit.imported_evidence(self.package)
        if pin and not pin.releases.first <= release <= pin.releases.last:
            return f"it has {pin.source}"
        if finding := failing_import(imported, Lifetime(release, release)):
            return finding
        if self.unit.distribution:  # whose version tests will see the host, and take their later branches
            finding = None if self.package.end else imported.latest
        else:
            is_sure = self.unit.name in self.known.speakers or self.own.oldest(Reach.CONDITIONAL)
            finding = self.own.newest(Reach.IMPORTED if is_sure else Reach.CALLED)
        return finding if finding and finding.use.lifetime.first > release else None

    def _is_ruled_out(self, release: Release, subject: str) -> bool:
        if objection := self._objection(release):
            note = f"{subject} {spell(release)} does not apply to {self.unit.name}: {objection}"
            self._report(note, is_loud=self.unit.name == "__main__")
        return bool(objection)

    def _report(self, note: str, is_loud: bool) -> None:
        self.notes.append(note)
        self.warnings += [note] * is_loud

    def _pin(self) -> Pin | None:
        if self.requirement or self.unit.project is None:
            pin = self.requirement
        else:
            try:
                pin = self._pin_near(self.unit.project)
            except (CompatError, OSError) as error:
                self._report(f"the pin of {self.unit.name} is passed over: {error}", is_loud=False)
                return None
        other = self.known.program_pin
        if other and (pin is None or pin.releases.last == NEVER) and not self._objection(other.releases.last):
            return other
        return pin

    def _by_pin(self) -> Date | None:
        pin = self._pin()
        if pin is None or (pin.releases.last >= self.known.host and not pin.is_exact):
            return None
        if finding := failing_import(self.own, pin.releases):
            self._report(f"{pin.source} is ruled out by the code's own imports: {finding}", is_loud=True)
            return None
        if pin.is_exact:
            return self._made(pin.releases, pin.source)
        start, end = self._findings()
        first, last = map(self._made(pin.releases, "").clamp, range_of(start, end))
        is_narrower = (first, last) != pin.releases
        reasons = (pin.source, *(filter(None, (start, end)) if is_narrower else ()))
        return self._made(Lifetime(first, last), "; ".join(map(str, dict.fromkeys(reasons))))

    def _by_checkpoint(self) -> Date | None:
        """Saving again changes the release, and the code may be newer than the weights. So evidence comes first."""
        saved = self.unit.file and self.known.checkpoints.get(self.unit.file.parent)
        if not saved:
            return None
        release = max(saved, self.package.knows)
        if release[0] != saved[0] or release >= self.known.host or release > range_of(*self._findings()).last:
            return None
        source = f"its checkpoint was saved by {spell(saved)}"
        later = f"; {self.package.latest}" if release > saved else ""
        return self._made(Lifetime(release, release), source + later)

    def _findings(self) -> tuple[Clue | None, Clue | None]:
        """Where a package's files disagree, the module speaks for itself."""
        if self.package.end:  # old code that serves several releases is right with the meanings of the last
            return self.package.latest, self.package.end
        end = self.own.oldest(Reach.IMPORTED, imports_only=True)  # after which it cannot even be imported
        if self.unit.distribution:
            return self.own.start if end else self.package.start, end
        end = self.own.end or end
        return (self.own if end or self.package.oldest(Reach.CONDITIONAL) else self.package).start, end

    def _by_evidence(self) -> Date:
        start, end = self._findings()
        if self.unit.distribution and end is None:  # its version tests see the host, and take their later branches
            later = self.package.latest
            start = later if later and later.use.lifetime.first <= self.known.host else start
        releases, reasons = range_of(start, end), [*filter(None, (start, end))]
        if (pin := self._pin()) and releases.first < pin.releases.first <= releases.last and not pin.is_exact:
            releases, reasons = Lifetime(pin.releases.first, releases.last), [pin.source, *filter(None, [end])]  # type: ignore[list-item]
        if end and releases.last >= self.known.host:
            reasons.remove(end)
        return self._made(releases, "; ".join(map(str, dict.fromkeys(reasons))) or Date.source)
