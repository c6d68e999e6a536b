"""Tell people, scripts and GitHub what a run did."""

import json
import os
import sys
import time
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import TextIO

from kvcompat.history.releases import Release, spell
from kvcompat_migrate.runner import Note, Place, Result, shown

_COLOURS = {"+++": "1", "---": "1", "@@": "36", "+": "32", "-": "31"}
_QUIET_SECONDS = 2
_MOST_NAMED = 20
# What would end or alter one of GitHub's workflow commands.
_IN_MESSAGES = "%\r\n"
_IN_PROPERTIES = _IN_MESSAGES + ":,"


def with_progress(results: Iterable[Result], total: int) -> Iterator[Result]:
    """A counter on a terminal, an occasional line elsewhere; nothing for a short run."""
    terminal, due, shown_any = sys.stderr.isatty(), time.monotonic() + _QUIET_SECONDS, False
    for done, result in enumerate(results, 1):
        if time.monotonic() >= due:
            print(f"{done}/{total} files", end="\r" if terminal else "\n", file=sys.stderr, flush=True)
            due, shown_any = time.monotonic() + (0.1 if terminal else 10), True
        yield result
    if shown_any and terminal:
        print("\x1b[K", end="", file=sys.stderr)


def print_diff(diff: str, stream: TextIO) -> None:
    if not stream.isatty() or os.environ.get("NO_COLOR"):
        stream.flush()
        stream.buffer.write(diff.encode(errors="surrogateescape"))  # text mode would rewrite the line ends
        return
    for line in diff.splitlines():
        colour = next((code for prefix, code in _COLOURS.items() if line.startswith(prefix)), "0")
        print(f"\x1b[{colour}m{_printable(line)}\x1b[0m", file=stream)


def _printable(text: str) -> str:
    """Names and code come from the user's files, and must not steer the terminal."""
    return "".join(char if char.isprintable() or char == "\t" else ascii(char)[1:-1] for char in text)


def _change(result: Result, writes: bool) -> str:
    return f"{'rewritten' if writes else 'would be rewritten'} ({', '.join(result.rules)})"


def as_text(results: list[Result], writes: bool) -> Iterator[str]:
    for result in results:
        path = shown(result.path)
        if result.data is not None and result.rules:
            yield _printable(f"{path}: {_change(result, writes)}")
        for place in result.places:
            yield _printable(f"{_where(result, place)}: {place.reason}; {place.advice} [{place.rule}]")


def _where(result: Result, spot: Place | Note) -> str:
    return f"{shown(result.path)}:{f'cell {spot.cell}:' if spot.cell else ''}{spot.line}"


def notices(results: list[Result]) -> Iterator[str]:
    is_old_project = any(result.data is not None or result.places for result in results)
    for result in results:
        for note in result.notes if is_old_project else ():
            yield _printable(f"{_where(result, note)}: note: {note.text}")
        if result.error:
            yield _printable(f"{shown(result.path)}: error: {result.error}")
    unrelated = [shown(result.path) for result in results if result.unrelated]
    if len(unrelated) > _MOST_NAMED:
        unrelated[_MOST_NAMED - 1 :] = [f"{len(unrelated) - _MOST_NAMED + 1} more files"]
    for name in unrelated:
        yield _printable(f"{name}: note: left alone, since nothing ties its cache to transformers")


def as_github(results: list[Result], writes: bool) -> Iterator[str]:
    for result in results:
        path = shown(result.path)
        if result.error:
            yield _annotation("error", result.error, file=path)
        elif result.data is not None and result.rules:
            yield _annotation("notice" if writes else "warning", _change(result, writes), file=path)
        for place in result.places:
            message = f"cell {place.cell}, line {place.line}: " * bool(place.cell) + f"{place.reason}; {place.advice}"
            yield _annotation(
                "warning", message, file=path, line="1" if place.cell else str(place.line), title=place.rule
            )


def _annotation(level: str, message: str, **properties: str) -> str:
    def escape(text: str, special: str) -> str:
        return "".join(f"%{ord(char):02X}" if char in special else char for char in text)

    fields = ",".join(f"{key}={escape(value, _IN_PROPERTIES)}" for key, value in properties.items())
    return f"::{level} {fields}::{escape(message, _IN_MESSAGES)}"


def as_json(results: list[Result], writes: bool, target: Release, checked: int) -> str:
    entries = [
        {
            "path": shown(result.path),
            "changed": result.data is not None,
            "rules": result.rules,
            "left": [asdict(place) for place in result.places],
            "error": result.error or None,
            **({"diff": result.diff} if result.diff else {}),
        }
        for result in results
        if result.data is not None or result.places or result.error
    ]
    content = {"target": spell(target), "written": writes, "files": entries, "summary": _counts(results, checked)}
    return json.dumps(content, indent=2)


def _counts(results: list[Result], checked: int) -> dict[str, int]:
    return {
        "checked": checked,
        "changed": sum(result.data is not None for result in results),
        "left": sum(len(result.places) for result in results),
        "errors": sum(bool(result.error) for result in results),
    }


def summary(results: list[Result], writes: bool, target: Release, checked: int) -> str:
    def count(number: int, noun: str) -> str:
        return f"{number} {noun}{'s' * (number != 1)}"

    counts = _counts(results, checked)
    return (
        f"{count(checked, 'file')} checked for transformers {spell(target)}: "
        f"{counts['changed']} {'changed' if writes else 'would change'}, "
        f"{count(counts['left'], 'place')} left for a person, {count(counts['errors'], 'error')}."
    )
