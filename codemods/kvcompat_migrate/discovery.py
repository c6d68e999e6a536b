"""Find the Python files and notebooks under a folder."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

SUFFIXES = (".py", ".ipynb")
_SKIPPED = {".git", ".hg", ".ipynb_checkpoints", ".nox", ".tox", "__pycache__", "node_modules", "site-packages"}
_PROJECT_MARKS = (".git", "pyproject.toml", "setup.py")

Ignores = list[tuple[Path, Any]]


def _nearest(folder: Path, marks: tuple[str, ...]) -> Path | None:
    for candidate in (folder, *folder.parents):
        if candidate.name == "site-packages":
            return None
        if any(os.path.exists(candidate / mark) for mark in marks):
            return candidate
    return None


def project_root(folder: Path) -> Path | None:
    return _nearest(folder, _PROJECT_MARKS)


def walk(folder: Path, on_error: Callable[[OSError], None]) -> Iterator[Path]:
    """Absolute paths, in a fixed order. Links to folders are not followed."""
    folder = Path(os.path.abspath(folder))
    repository = _nearest(folder, (".git",))
    above = [parent for parent in reversed(folder.parents) if repository and parent.is_relative_to(repository)]
    ignores = [rules for parent in above for rules in _gitignore(parent)]
    # Naming an ignored folder overrules the rules that ignore it.
    yield from _walk(folder, [] if is_ignored(folder, ignores, is_folder=True) else ignores, on_error)


def _walk(folder: Path, ignores: Ignores, on_error: Callable[[OSError], None]) -> Iterator[Path]:
    try:
        ignores = [*ignores, *_gitignore(folder)]
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        on_error(error)
        return
    for entry in entries:
        if entry.is_dir(follow_symlinks=False):
            path = Path(entry.path)
            if (
                entry.name not in _SKIPPED
                and not _is_environment(path)
                and not is_ignored(path, ignores, is_folder=True)
            ):
                yield from _walk(path, ignores, on_error)
        elif entry.name.endswith(SUFFIXES) and not is_ignored(Path(entry.path), ignores):
            yield Path(entry.path)


def _is_environment(folder: Path) -> bool:
    """A project may have a stray `pyvenv.cfg`, or be an environment too. Then only its `site-packages` is skipped."""
    if not any(os.path.exists(folder / mark) for mark in ("pyvenv.cfg", "conda-meta")):
        return False
    has_python = any(os.path.lexists(folder / it) for it in ("bin/python", "Scripts/python.exe", "python.exe"))
    return has_python and not any(folder.glob("*.py")) and not any(os.path.exists(folder / it) for it in _PROJECT_MARKS)


def _gitignore(folder: Path) -> Ignores:
    path = folder / ".gitignore"
    return ignore_rules(folder, path.read_text("utf-8-sig", errors="replace").splitlines()) if path.is_file() else []


def ignore_rules(folder: Path, patterns: list[str]) -> Ignores:
    if not patterns:
        return []
    from pathspec import GitIgnoreSpec  # a fifth of the start-up time, which a run on named files can do without

    return [(folder, GitIgnoreSpec.from_lines(patterns))]


def is_ignored(path: Path, ignores: Ignores, is_folder: bool = False) -> bool:
    for base, spec in reversed(ignores):
        if path.is_relative_to(base):
            verdict = spec.check_file(path.relative_to(base).as_posix() + "/" * is_folder).include
            if verdict is not None:
                return verdict
    return False
