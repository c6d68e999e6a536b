"""The date of every module in the process. Each is worked out once, when it is first asked for."""

import sys
import threading
import warnings
from dataclasses import replace
from functools import cache
from pathlib import Path
from types import CodeType, FrameType, FunctionType
from typing import Any

from kvcompat.dating import units
from kvcompat.dating.dates import UNDATED, Date
from kvcompat.dating.evidence.findings import Evidence
from kvcompat.dating.functions import code_objects
from kvcompat.dating.pins import find_pin
from kvcompat.dating.rules import Circumstances, Dater
from kvcompat.dating.units import DatedUnit, Scope
from kvcompat.errors import CompatWarning
from kvcompat.history.releases import NEWEST, Release

_MOST_REMEMBERED = 4096


class Register:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        #: For each folder of remote code, the local checkpoint that it was copied from.
        self._origins: dict[Path, Path] = {}
        #: By the identity of a namespace, what is known to have run in it without a file.
        self._unfiled: dict[int, tuple[Scope, dict[Any, None]]] = {}
        self.reset(Circumstances(NEWEST))

    def reset(self, circumstances: Circumstances) -> None:
        with self._lock:
            self.circumstances = circumstances
            self._packages: dict[Any, Evidence] = {}
            self._dates: dict[Any, Date] = {}
            self._pin_near = cache(lambda folder: find_pin([folder]))
            #: By the identities of a function's code and globals, which it keeps alive.
            self._quick: dict[tuple[int, int, Release | None], tuple[Date, Any, Any]] = {}
            self._warned: set[str] = set()

    def change(self, **changes: Any) -> None:
        self.reset(replace(self.circumstances, **changes))

    def note_checkpoint(self, folder: Path, saved_by: Release | None, origin: Path | None) -> None:
        """Remote code has been put into `folder`, from a checkpoint that may be in the folder `origin`."""
        if saved_by:
            self.circumstances.checkpoints.setdefault(folder, saved_by)
        if origin:
            self._origins.setdefault(folder, origin)

    def note_running(self, frame: FrameType) -> None:
        """Code without a file is gone once it has run, so what it imports has to be noted meanwhile."""
        if frame.f_code.co_name == "<module>" and units.file_of(frame.f_globals, frame.f_code) is None:
            with self._lock:
                self._collect(frame.f_globals)

    def date_of(self, scope: Scope, code: CodeType | None = None, patched: Release | None = None) -> Date:
        """Of the module with these globals. `patched` is the `written_for` of the model concerned."""
        key = id(scope), id(code), patched
        if (known := self._quick.get(key)) is None:
            with self._lock:
                if len(self._quick) > _MOST_REMEMBERED:
                    self._quick.clear()
                known = self._quick[key] = self._date_of(scope, code, patched), scope, code
        return known[0]

    def known_dates(self) -> list[Date]:
        """Those that have been asked for, oldest request first."""
        return list(self._dates.values())

    def _collect(self, scope: Scope) -> dict[Any, None]:
        if len(self._unfiled) > _MOST_REMEMBERED:
            del self._unfiled[next(iter(self._unfiled))]
        seen = self._unfiled.setdefault(id(scope), (scope, {}))[1]
        inner = {it for root in seen if isinstance(root, CodeType) for it in code_objects(root)}
        for code in units.unfiled_code(scope):
            if code not in seen and code not in inner:
                seen[code] = None
                inner.update(code_objects(code) if isinstance(code, CodeType) else ())
                self._quick.clear()  # a notebook's date narrows as it grows
        return seen

    def _date_of(self, scope: Scope, code: CodeType | None, patched: Release | None) -> Date:
        file, pieces = units.file_of(scope, code), {}
        if file is None:
            file, pieces = units.file_of(scope, None), self._collect(scope)
        key = scope.get("__name__"), file, patched, *((id(scope), len(pieces)) if pieces else ())
        if key not in self._dates:
            unit = DatedUnit.in_file(scope, file) if file else DatedUnit(scope.get("__name__") or "__main__", None)
            unit.pieces, unit.origin = units.piece_of(list(pieces)), file and self._origins.get(file.parent)
            dater = Dater(unit, self.circumstances, lambda: self._evidence(unit), self._pin_near)
            self._dates[key] = dater.date(patched)
            for warning in set(dater.warnings) - self._warned:
                self._warned.add(warning)
                warnings.warn(f"{warning}. It is dated {self._dates[key]}.", CompatWarning, stacklevel=2)
        return self._dates[key]

    def _evidence(self, unit: DatedUnit) -> Evidence:
        if unit.pieces or not unit.depth or unit.file is None:
            return Evidence(unit.package_sources())
        # Every module of a package shares its evidence, unless the way down to it leads through a plain folder.
        is_plain = any(not (folder / "__init__.py").is_file() for folder in unit.file.parents[: unit.depth])
        if (key := unit.file.parent if is_plain else unit.top) not in self._packages:
            self._packages[key] = Evidence(unit.package_sources())
        return self._packages[key]


register = Register()


def date_of_frame(frame: FrameType, patched: Release | None = None) -> Date:
    return register.date_of(frame.f_globals, frame.f_code, patched)


def date_of_function(function: FunctionType | None, patched: Release | None = None) -> Date:
    return UNDATED if function is None else register.date_of(function.__globals__, function.__code__, patched)


def date_of_class(cls: type, patched: Release | None = None) -> Date:
    """Of the module that defines it, which `exec` or `runpy` may have left out of `sys.modules`."""
    for member in vars(cls).values():
        while type(member) is FunctionType and member.__globals__.get("__name__") != cls.__module__:
            member = vars(member).get("__wrapped__")
        if type(member) is FunctionType:
            return date_of_function(member, patched)
    module = sys.modules.get(cls.__module__)
    return UNDATED if module is None else register.date_of(vars(module), None, patched)
