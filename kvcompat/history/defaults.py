"""What each release did when a program did not say. The table is derived from their source."""

import ast
from functools import cache
from pathlib import Path
from typing import Any

from kvcompat.history.releases import Release, parse

TABLE = Path(__file__).with_suffix(".txt")
#: In the table, and as a value: the release had no such setting.
ABSENT = "-"


@cache
def _table() -> dict[str, dict[Release, Any]]:
    def entry(cell: str) -> tuple[Release, Any]:
        release, text = cell.split(" ", 1)
        return parse(release), ABSENT if text == ABSENT else ast.literal_eval(text)

    rows = (line.split("\t") for line in TABLE.read_text().splitlines()[1:])
    return {name: dict(map(entry, cells)) for name, *cells in rows}


def changes(name: str) -> dict[Release, Any]:
    """Each value, by the first release that had it."""
    return _table()[name]


@cache
def default(name: str, release: Release) -> Any:
    return next((value for first, value in reversed(changes(name).items()) if first <= release), ABSENT)


@cache
def defaults_of(owner: str, release: Release) -> dict[str, Any]:
    """All the settings that "config" or "generation_config" had."""
    values = {name.partition(".")[2]: default(name, release) for name in _table() if name.startswith(f"{owner}.")}
    return {name: value for name, value in values.items() if value != ABSENT}


def names_of(owner: str) -> list[str]:
    """Those that it had in any release."""
    return [name.partition(".")[2] for name in _table() if name.startswith(f"{owner}.")]
