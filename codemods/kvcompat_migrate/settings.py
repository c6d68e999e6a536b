"""The `[tool.kvcompat-migrate]` table of pyproject.toml."""

import sys
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

from kvcompat import history
from kvcompat.history.releases import NEWEST, Release, parse

TABLE = "kvcompat-migrate"
_TYPES = {"target": str, "written_for": str, "only": list, "skip": list, "exclude": list}


class UsageError(Exception):
    """The command line or the settings are wrong."""


@dataclass
class Settings:
    folder: Path = field(default_factory=Path.cwd)
    target: str | None = None
    written_for: str | None = None
    only: list[str] = field(default_factory=list)
    skip: list[str] = field(default_factory=list)
    exclude: list[str] = field(default_factory=list)


def load(start: Path) -> Settings:
    """From the nearest pyproject.toml that has the table, looking no higher than the repository."""
    for folder in (start, *start.parents):
        path = folder / "pyproject.toml"
        if path.is_file() and (table := _table(path)) is not None:
            return Settings(folder, **table)
        if (folder / ".git").exists():
            break
    return Settings()


def _table(path: Path) -> dict | None:
    try:
        table = tomllib.loads(path.read_text("utf-8-sig")).get("tool", {}).get(TABLE)
    except (OSError, ValueError) as error:
        raise UsageError(f"{path}: {error}") from error
    if not isinstance(table, dict | None):
        raise UsageError(f"{path}: tool.{TABLE} must be a table")
    for key, value in (table or {}).items():
        if key not in _TYPES:
            raise UsageError(f"{path}: unknown setting {key!r}; the settings are {', '.join(_TYPES)}")
        if not isinstance(value, _TYPES[key]) or not all(isinstance(item, str) for item in value):
            raise UsageError(f"{path}: {key} must be {'a string' if _TYPES[key] is str else 'a list of strings'}")
    return table


def default_target() -> Release:
    try:
        installed = parse(metadata.version("transformers"))
    except metadata.PackageNotFoundError:
        return NEWEST
    return installed if installed >= history.OLDEST_TARGET else NEWEST
