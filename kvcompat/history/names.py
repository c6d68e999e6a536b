"""Which releases had each importable name of transformers, as `removed.txt` records it.

    [MODULE] RELEASE         starts a section. RELEASE is the module's last, if it vanished
    *                        `import *` once gave all its public names
    RELEASE HOMES NAME...    names that RELEASE had and the next did not
    RELEASE + NAME...        names that RELEASE added or brought back. With no names, it added the module
    ~ NAME...                names that some release serves without defining them, so that their dates are unknown

HOMES are the modules that may still have the names, or `-`, and `NAME=OTHER` is called OTHER there. In place of homes,
`import` marks names of modules, and `=` marks constants, spelled `NAME=LITERAL`. After `~`, `.` is the module itself.
"""

from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

from kvcompat.history.releases import ALWAYS, NEVER, OLDEST, Lifetime, Release, parse

PATH = Path(__file__).with_name("removed.txt")


class Removed(NamedTuple):
    last: Release
    homes: tuple[str, ...]
    called: str


class Section(NamedTuple):
    vanished_after: Release | None
    exported_everything: bool
    rows: list[str]


@cache
def sections() -> dict[str, Section]:
    found = {}
    for text in PATH.read_text(encoding="utf-8").split("\n[")[1:]:
        title, *rows = text.splitlines()
        module, _, last = title.partition("]")
        found[module] = Section(parse(last) if last else None, "*" in rows, [row for row in rows if row != "*"])
    return found


def _changes(module: str) -> Iterator[tuple[Release, str, list[str]]]:
    for row in sections()[module].rows if module in sections() else ():
        if not row.startswith("~"):
            release, homes, *names = row.split()
            yield parse(release), homes, names


@cache
def removed_from(module: str, host: Release) -> dict[str, Removed]:
    """The names that some release before `host` was the last to have. A few of them came back later."""
    found = {}
    for last, homes, names in _changes(module):
        if last < host and homes != "+":
            places = tuple(
                f"transformers{home}" if home[0] == "." else home for home in homes.split(",") if home != "-"
            )
            for spelled in names:
                name, _, called = spelled.partition("=")
                found[name] = Removed(last, places, called or name)
    return found


@cache
def lifetimes(module: str) -> dict[str, Lifetime]:
    """Of a module's names that came or went, and under "." of the module itself."""
    if module not in sections():
        return {}
    section, changes = sections()[module], list(_changes(module))
    first = next((release for release, homes, names in changes if homes == "+" and not names), OLDEST)
    found = {".": Lifetime(first, section.vanished_after or NEVER)}
    for release, homes, names in changes:
        for name in (spelled.partition("=")[0] for spelled in names):
            since = found[name].first if name in found else release if homes == "+" else first
            found[name] = Lifetime(since, NEVER if homes == "+" else release)
    unknown = (name for row in section.rows if row.startswith("~") for name in row.split()[1:])
    return found | dict.fromkeys(unknown, ALWAYS)


def lifetime(module: str, name: str = ".") -> Lifetime:
    """The releases on which `from module import name` can work."""
    known = lifetimes(module)
    submodule = lifetimes(f"{module}.{name}")
    return known.get(name) or submodule.get(".") or known.get(".") or ALWAYS
