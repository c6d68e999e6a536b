"""Finding the release of transformers that a project asks for."""

import ast
import json
import os
import re
import sys
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from packaging.markers import InvalidMarker, Marker
from packaging.version import Version

from kvcompat.errors import CompatError
from kvcompat.history.releases import LAST_MINOR, NEVER, OLDEST, Lifetime, before, parse, spell

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

# A folder's main files are believed before its other ones.
_MAIN_FILES = ("requirements.txt", "pyproject.toml", "setup.py", "setup.cfg", "environment.yml", "environment.yaml")
_OTHER_FILES = ("*requirements*.txt", "*requirements*.in", "requirements/*.txt", "constraints*.txt", "Pipfile")

_REQUIREMENT = re.compile(r"transformers\s*(?:\[[^\]]*\])?[\s(]*(?P<versions>[=<>~^!][^;]*)(?:;(?P<marker>.*))?", re.I)
_CLAUSE = re.compile(r"(===?|~=|>=?|<=?|!=|[=~^])\s*v?(\d+(?:\.\d+){0,2})")
_EXACT, _FLOORS = ("===", "==", "="), ("~=", "~", "^", ">=", ">")
_TAGGED_URL = re.compile(r"\S*\s*@?\s*git\+\S+/transformers(?:\.git)?@v?(?P<version>\d+\.\d+(?:\.\d+)?)", re.I)
_INCLUDE = re.compile(r"(?:-r|-c|--requirement|--constraint)[\s=]*(?P<path>.+)")
# What may stand before a requirement: a YAML bullet, pip's flag for an editable one, a key, or conda's channel.
_LEAD = re.compile(r"^(?:-\s+|-e\s+|install_requires\s*=\s*)?[\"']?(?:[\w-]+::)?")

# A bound older than Llama's first release says nothing about the code.
_OLDEST_USEFUL_BOUND = Version("4.28")


@dataclass(frozen=True)
class Pin:
    #: The one release to try the project on.
    version: str
    #: All that it allows. Those before the oldest that kvcompat knows count as that one.
    releases: Lifetime
    #: The requirement, and where it stands.
    source: str
    is_exact: bool

    def __str__(self) -> str:
        return f"{self.version} ({self.source})"


def find_pin(starts: Iterable[Path]) -> Pin | None:
    """The pin nearest to the first of these folders that has one at or above it."""
    for folder in dict.fromkeys(folder for start in starts for folder in _upwards(start)):
        groups = [
            [pin for path in _files(folder, names) for pin in _pins(path)] for names in (_MAIN_FILES, _OTHER_FILES)
        ]
        for pins in filter(None, (*([pin for pin in group if pin.is_exact] for group in groups), *groups)):
            return _narrowest(pins)
    return None


def _narrowest(pins: list[Pin]) -> Pin:
    first, last = max(pin.releases.first for pin in pins), min(pin.releases.last for pin in pins)
    if first > last:
        raise CompatError(f"The project names several releases: {'; '.join(map(str, pins))}. Name one yourself.")
    chosen = min(pins, key=lambda pin: (pin.releases.last != last, pin.releases.first != first))
    return replace(chosen, releases=Lifetime(first, last))


def pin_in(line: str, place: str) -> Pin | None:
    """The pin in one requirement, if that is transformers' and says anything."""
    if url := _TAGGED_URL.match(line):
        clauses, line = {"==": url["version"]}, f"transformers at v{url['version']}"
    elif (found := _REQUIREMENT.fullmatch(line)) and _applies(found["marker"]):
        clauses = dict(_CLAUSE.findall(found["versions"]))
    else:
        return None
    exact = next((clauses[sign] for sign in _EXACT if "." in clauses.get(sign, "")), None)
    lowest, highest = exact or next((clauses[sign] for sign in _FLOORS if sign in clauses), None), _highest(clauses)
    # Of a range, the lowest release is the one that its author had.
    version = lowest if exact or (lowest and Version(lowest) >= _OLDEST_USEFUL_BOUND) else highest
    releases = Lifetime(*(max(it, OLDEST) for it in (parse(lowest or "0"), parse(highest) if highest else NEVER)))
    return Pin(version, releases, f"{' '.join(line.split())} in {place}", exact is not None) if version else None


def _highest(clauses: dict[str, str]) -> str | None:
    ends = []
    for sign, text in clauses.items():
        major, minor, places = *parse(text), text.count(".")
        if sign == "<":
            ends.append((major, minor) if Version(text).micro else before((major, minor)))
        elif sign == "<=" or (sign in (*_EXACT, "~") and places) or (sign == "~=" and places > 1):
            ends.append((major, minor))
        elif sign in (*_EXACT, "~", "~=", "^"):
            ends.append(before((major + 1, 0)) if major in LAST_MINOR else NEVER)
    end = min(ends, default=NEVER)
    return None if end == NEVER else clauses["<="] if parse(clauses.get("<=", "0")) == end else spell(end)


def _upwards(start: Path) -> Iterator[Path]:
    """As far as the repository's root, and never into a folder that unrelated projects share."""
    yield start
    for child, folder in zip((start, *start.parents), start.parents, strict=False):
        if (
            (child / ".git").exists()
            or folder == Path.home()
            or (len(folder.parents) < 2 and not (folder / ".git").exists())
        ):
            return
        yield folder


def _files(folder: Path, patterns: Iterable[str]) -> list[Path]:
    return list(dict.fromkeys(path for pattern in patterns for path in sorted(folder.glob(pattern)) if path.is_file()))


def _pins(path: Path, including: tuple[Path, ...] = ()) -> Iterator[Pin]:
    for line in _requirements(path):
        if include := _INCLUDE.fullmatch(line):
            other = (path.parent / include["path"]).resolve()
            if other.is_file() and other not in including:
                yield from _pins(other, (*including, other))
        elif pin := pin_in(line, os.path.relpath(path)):
            yield pin


def _applies(marker: str | None) -> bool:
    try:
        return not marker or Marker(marker.strip()).evaluate()
    except InvalidMarker:
        return True


def _requirements(path: Path) -> list[str]:
    """The lines or strings of a file that may be requirements."""
    data = path.read_bytes()
    text = data.decode(json.detect_encoding(data), "replace")  # PowerShell's `pip freeze >` writes UTF-16
    if "transformers" not in text.lower() and path.suffix not in (".txt", ".in"):
        return []
    try:
        if path.suffix == ".py":
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                constants = [node.value for node in ast.walk(ast.parse(data)) if isinstance(node, ast.Constant)]
            text = "\n".join(value for value in constants if isinstance(value, str))
        elif path.suffix == ".toml" or path.name == "Pipfile":
            text = "\n".join(_strings(tomllib.loads(text)))
    except (SyntaxError, ValueError) as error:
        raise CompatError(f"Cannot read the transformers pin in {path}: {error}. Name the release yourself.") from None
    lines = re.sub(r"\\\r?\n", " ", text).splitlines()
    return [_LEAD.sub("", re.split(r"(?:^|\s)#|\s--hash", line)[0].strip()) for line in lines]


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _strings(item)
    elif isinstance(value, dict):
        for name, item in value.items():
            versions = item.get("version") if isinstance(item, dict) else item
            if name.lower() == "transformers" and isinstance(versions, str):  # Poetry's form, and Pipenv's
                yield f"{name}{'==' if versions[:1].isdigit() else ''}{versions}"
            else:
                yield from _strings(item)
