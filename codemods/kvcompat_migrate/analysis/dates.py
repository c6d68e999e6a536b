"""A file's date, by the rules that the bridge follows too."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from kvcompat.dating.dates import Date
from kvcompat.dating.evidence.findings import Evidence
from kvcompat.dating.evidence.sources import SourceFile
from kvcompat.dating.pins import find_pin
from kvcompat.dating.rules import Circumstances, Dater
from kvcompat.dating.statements import Statements
from kvcompat.dating.units import DatedUnit
from kvcompat.errors import CompatError
from kvcompat.history.releases import Release, parse

_STAMP = re.compile(r"""(?:\bold_\w+|past_of)\((?:.*, )?["']([45]\.\d+)["'][,)]""")


@dataclass(frozen=True)
class Dated:
    date: Date
    #: The latest release that the file itself, and that its package, shows any knowledge of.
    knows: Release
    package_knows: Release
    #: Whether a search of its bytes finds anything that the target lacks.
    may_use_removed: bool = True


class _Unit(DatedUnit):
    """Its own code is in `pieces`, since it may be a notebook's, or have come through a pipe."""

    def own_sources(self) -> list[SourceFile]:
        return self.pieces


class Dates:
    def __init__(self, target: Release, written_for: Release | None) -> None:
        self._target, self._statements = target, Statements(written_for)
        self._packages: dict[Path | None, Evidence] = {}
        self._pin_near = cache(lambda folder: find_pin([folder]))

    def of(self, path: Path, code: str) -> Dated:
        is_hub_file = path.name.startswith(("modeling_", "configuration_"))  # its folder is loaded as a package
        unit = _Unit.in_file({}, path)
        unit.depth = max(unit.depth, is_hub_file)
        unit.pieces = [SourceFile(str(path), code.encode(errors="replace"))]
        if not unit.depth or path.suffix != ".py":
            package = Evidence(unit.pieces)
        elif (package := self._packages.get(unit.top)) is None:  # type: ignore[assignment]
            package = self._packages[unit.top] = Evidence(DatedUnit("", path, unit.depth).package_sources())
        saved = _saved_by(path.parent)
        known = Circumstances(self._target, self._statements, checkpoints={path.parent: saved} if saved else {})
        dater = Dater(unit, known, lambda: package, self._pin_near)
        if stamps := _STAMP.findall(code) if "kvcompat" in code else ():  # an earlier run has dated it
            release = min(map(parse, stamps))
            return Dated(Date(release, release, True, True), release, release)
        may_use_removed = any(it.last < self._target for it in unit.pieces[0].candidates)
        return Dated(dater.date(), dater.own.knows, package.knows, may_use_removed)


def _saved_by(folder: Path) -> Release | None:
    with suppress(OSError, ValueError, LookupError, TypeError, CompatError):
        return parse(json.loads((folder / "config.json").read_bytes())["transformers_version"])
    return None
