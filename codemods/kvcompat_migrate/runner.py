"""Migrate many files. Nothing is written until all are planned, so each sees the others as they were."""

import difflib
import gc
import os
from collections.abc import Callable, Iterator
from concurrent import futures
from dataclasses import dataclass, field, replace
from pathlib import Path

from kvcompat_migrate import files
from kvcompat_migrate.analysis.dates import Dates
from kvcompat_migrate.analysis.project import Project
from kvcompat_migrate.engine import Finding, cautions, migrate
from kvcompat_migrate.notebook import Notebook, lines_of
from kvcompat_migrate.plan import Options

_FILES_PER_PROCESS = 200  # with fewer, starting a process and reading the project again costs more than it saves


@dataclass(frozen=True)
class Place:
    rule: str
    reason: str
    advice: str
    cell: int | None
    line: int


@dataclass(frozen=True)
class Note:
    text: str
    cell: int | None
    line: int


@dataclass
class Result:
    path: Path
    #: The new content, if there is any.
    data: bytes | None = None
    rules: list[str] = field(default_factory=list)
    places: list[Place] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    diff: str = ""
    error: str = ""
    unrelated: bool = False
    #: When it was last changed, or None for a file that is new.
    modified: int | None = 0
    code: str = ""


def shown(path: Path) -> str:
    """A path as the user would type it."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def describe(error: BaseException) -> str:
    if isinstance(error, SyntaxError):
        return f"syntax error{f' on line {error.lineno}' if error.lineno else ''}: {error.msg}"
    if isinstance(error, RecursionError | MemoryError):
        return "nested too deeply to analyse"
    if isinstance(error, OSError | ValueError):
        return getattr(error, "strerror", None) or str(error)
    return f"a fault in kvcompat-migrate ({type(error).__name__}: {error}); please report it"


@dataclass
class Job:
    project: Project
    options: Options
    writes: bool
    diffs: bool

    def __post_init__(self) -> None:
        self._dates = Dates(self.options.target, self.options.written_for)

    def __call__(self, path: Path, data: bytes | None = None) -> Result:
        try:
            modified = path.stat().st_mtime_ns if data is None else 0
            document = files.read(path) if data is None else files.decode(data, path)
            return replace(self._migrate(path, document), modified=modified)
        except Exception as error:  # one file, however odd, must not end the run
            return Result(path, error=describe(error))

    def _migrate(self, path: Path, document: files.Document) -> Result:
        old = document.code
        try:
            outcome = migrate(old, path, self.project, self.options, self._dates)
        except SyntaxError as error:
            cell, error.lineno = document.locate(old, error.lineno or 1)
            return Result(path, error=f"cell {cell}: " * bool(cell) + describe(error))
        result = Result(path, None, outcome.rules, unrelated=outcome.unrelated, code=outcome.code)
        for finding in outcome.findings:
            where = (outcome.code, finding.new_line) if self.writes else (old, finding.line)
            result.places.append(_place(finding, *document.locate(*where)))
        for cell in document.unfinished if isinstance(document, Notebook) else ():
            result.places.append(Place("todo", "this cell uses a cache, but does not parse", "finish it", cell, 1))
        shown_code = outcome.code if self.writes else old
        if "transformers" in old or outcome.rules:
            for line, text in cautions(shown_code):
                result.notes.append(Note(text, *document.locate(shown_code, line)))
        if outcome.code != old:
            result.data = document.encode(outcome.code)
            result.diff = _diff(path, document, outcome.code) if self.diffs else ""
        return result


def _place(finding: Finding, cell: int | None, line: int) -> Place:
    return Place(finding.rule, finding.reason, finding.advice, cell, line)


def _diff(path: Path, document: files.Document, code: str) -> str:
    sections = zip(document.sections(document.code), document.sections(code), strict=True)
    return "".join(unified_diff(path, old, new, cell) for (cell, old), (_, new) in sections)


def unified_diff(path: Path, old: str, new: str, cell: int | None = None) -> str:
    name = shown(path) + f":cell {cell}" * bool(cell)
    lines = difflib.unified_diff(lines_of(old), lines_of(new), name if old or cell else os.devnull, name)
    return "".join(line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in lines)


_worker_job: Callable[[Path], Result]


def _start_worker(paths: list[Path], options: Options, writes: bool, diffs: bool) -> None:
    global _worker_job
    relax_collector()
    _worker_job = Job(Project(paths), options, writes, diffs)


def _work(path: Path) -> Result:
    return _worker_job(path)


def relax_collector() -> None:
    """Syntax trees are many small objects, which the collector's default would scan again and again."""
    gc.set_threshold(100_000)


def run(job: Job, processes: int | None) -> Iterator[Result]:
    paths = job.project.paths
    processes = min(processes or min(os.cpu_count() or 1, len(paths) // _FILES_PER_PROCESS), len(paths))
    if processes <= 1:
        yield from map(job, paths)
        return
    setup = (paths, job.options, job.writes, job.diffs)
    with futures.ProcessPoolExecutor(processes, initializer=_start_worker, initargs=setup) as pool:
        yield from pool.map(_work, paths, chunksize=max(1, min(16, len(paths) // processes)))
