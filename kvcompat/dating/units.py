"""What is dated: a module in a file, or a namespace whose code has none, such as a notebook's."""

import os
import sys
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

from kvcompat.dating import distributions
from kvcompat.dating.evidence.compiled import read_code
from kvcompat.dating.evidence.findings import Evidence
from kvcompat.dating.evidence.sources import SourceFile, source_at, sources_in
from kvcompat.dating.evidence.syntax import read_source

Scope = dict[str, Any]

REMOTE = "transformers_modules"


@dataclass(eq=False)
class DatedUnit:
    #: As in its `__name__`.
    name: str
    file: Path | None
    #: How many folders up from the file its package begins.
    depth: int = 0
    #: For code without a file: the pieces that have been seen to run in its namespace.
    pieces: list[SourceFile] = field(default_factory=list)
    #: For remote code: the folder that it was copied from.
    origin: Path | None = None

    @classmethod
    def in_file(cls, scope: Scope, file: Path) -> "DatedUnit":
        name = scope.get("__name__") or "__main__"
        depth = len((scope.get("__package__") or "").split(".")) if scope.get("__package__") else 0
        if name.startswith(f"{REMOTE}."):
            return cls(name, file, 1)
        while not scope.get("__package__") and (file.parents[depth] / "__init__.py").is_file():  # a script in a package
            depth += 1
        return cls(name, file, min(depth, len(file.parents) - 1))

    @property
    def top(self) -> Path | None:
        """Its package's folder, or its own file if it is in none."""
        return self.file.parents[self.depth - 1] if self.file and self.depth else self.file

    @property
    def names(self) -> list[str]:
        """A script also goes by the name that it would be imported under."""
        if self.name != "__main__" or self.file is None or self.top is None:
            return [self.name]
        return [self.name, ".".join(self.file.with_suffix("").relative_to(self.top.parent).parts)]

    @cached_property
    def distribution(self) -> Any:
        return self.file and self.top and distributions.distribution_of(self.top, self.file)

    @property
    def project(self) -> Path | None:
        """Where the search for its project's pin begins."""
        if self.file is None:
            return Path.cwd() if self.name == "__main__" else None
        is_elsewhere = self.name.startswith(f"{REMOTE}.") or distributions.is_installed(self.file)
        return None if is_elsewhere else self.file.parent

    def own_sources(self) -> list[SourceFile]:
        return [*([source_at(self.file)] if self.file else ()), *self.pieces]

    def package_sources(self) -> list[SourceFile]:
        if not (self.file and self.top and self.depth):
            return self.own_sources()
        return [*sources_in(self.origin or self.top, self.file), *self.pieces]

    def imported_evidence(self, package: Evidence) -> Evidence:
        """Of the modules of its package that this process has imported, which had to work for it to run."""
        top = self.names[-1].partition(".")[0] if self.depth else None
        modules = (module for name, module in list(sys.modules.items()) if name.partition(".")[0] == top)
        files = {getattr(module, "__dict__", {}).get("__file__") for module in modules}
        files = {os.path.abspath(file) for file in files if isinstance(file, str)}
        return Evidence([*self.own_sources(), *(it for it in package.sources if it.name in files)], package)


def file_of(scope: Scope, code: CodeType | None) -> Path | None:
    """The source file of this code or, with none given, of the module."""
    own = scope.get("__file__")
    names = (own,) if code is None else (code.co_filename, own if code.co_filename[:1] != "<" else None)
    is_source = (
        name for name in names if isinstance(name, str) and not name.endswith((".pyc", ".so", ".pyd", ".ipynb"))
    )
    return next((Path(os.path.abspath(name)) for name in is_source if os.path.isfile(name)), None)


def unfiled_code(scope: Scope) -> list[CodeType | str]:
    """What has run in a namespace, as far as that can still be found: a notebook's cells, and else compiled code."""
    if isinstance(cells := scope.get("_ih"), list):  # IPython's history
        return [cell for cell in cells if isinstance(cell, str)]
    found: list[Any] = []
    frame = sys._getframe()
    while frame.f_back:
        frame = frame.f_back
        if frame.f_globals is scope and frame.f_code.co_name == "<module>":
            found.append(frame.f_code)
    members = [it for value in scope.values() for it in (vars(value).values() if type(value) is type else (value,))]
    found += [it.__code__ for it in members if type(it) is FunctionType and it.__globals__ is scope]
    return [code for code in found if file_of(scope, code) is None]


def piece_of(code: list[CodeType | str]) -> list[SourceFile]:
    texts, compiled = [it for it in code if isinstance(it, str)], [it for it in code if isinstance(it, CodeType)]
    pieces = [SourceFile("a cell", uses=read_source(text)) for text in texts]
    return [*pieces, SourceFile(compiled[0].co_filename, uses=read_code(compiled))] if compiled else pieces
