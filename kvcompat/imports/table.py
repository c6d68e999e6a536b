"""What each module of transformers has lost, as `removed.txt` records it.

    [MODULE] RELEASE         starts a section. RELEASE is the module's last, if it vanished
    *                        `import *` once gave all its public names
    RELEASE HOMES NAME...    names that RELEASE had and the next did not

HOMES are the modules that may still have the names, or `-`, and `NAME=OTHER` is called OTHER there. In place of homes,
`import` marks names of modules, and `=` marks constants, spelled `NAME=LITERAL`.
"""

from functools import cache
from pathlib import Path
from typing import NamedTuple

from kvcompat.release import Release, parse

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


@cache
def removed_from(module: str, host: Release) -> dict[str, Removed]:
    """The names that some release before `host` was the last to have. A few of them came back later."""
    found = {}
    for row in sections()[module].rows if module in sections() else ():
        release, homes, *names = row.split()
        if (last := parse(release)) < host:
            places = tuple(
                f"transformers{home}" if home[0] == "." else home for home in homes.split(",") if home != "-"
            )
            for spelled in names:
                name, _, called = spelled.partition("=")
                found[name] = Removed(last, places, called or name)
    return found
