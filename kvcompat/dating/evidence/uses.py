"""What a piece of code uses of transformers that only some releases had."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from enum import IntEnum, auto
from typing import NamedTuple

from kvcompat.history import names
from kvcompat.history.markers import MARKERS, MODEL_KEYWORDS
from kvcompat.history.releases import ALWAYS, NEWEST, OLDEST, Lifetime, Release

#: A condition that names one of these asks what is installed, or what kind of thing it has been given.
PROBES = frozenset(
    {"hasattr", "getattr", "isinstance", "issubclass", "signature", "find_spec", "dir", "__dict__", "__version__"}
)
#: In a file that names one of these, a flag may hold the answer to such a question.
SETS_FLAGS = PROBES - {"isinstance", "issubclass", "__dict__"} | {
    "ImportError",
    "ModuleNotFoundError",
    "AttributeError",
}

#: The word of each marker that a package could also have given to something of its own.
WORDS = {marker: re.findall(r"\w+", marker.partition("[")[0])[-1] for marker in MARKERS}
_WORDS = frozenset(WORDS.values())


class Reach(IntEnum):
    """How sure it is that a use is run."""

    GUARDED = auto()  # in a `try`, or behind a probe or a version test
    CONDITIONAL = auto()
    CALLED = auto()  # whenever its function is
    IMPORTED = auto()  # whenever its module is


class Use(NamedTuple):
    spelled: str
    lifetime: Lifetime
    reach: Reach

    @property
    def is_import(self) -> bool:
        return self.spelled not in MARKERS

    @property
    def own_name(self) -> str | None:
        """The entry of `Uses.defined` that would make this a use of the package's own attribute or keyword."""
        if self.is_import or self.spelled.endswith("]") or "(" in self.spelled.removeprefix("model("):
            return None
        word = WORDS[self.spelled]
        return f".{word}" if self.spelled.startswith(".") else f"{word}="


@dataclass
class Uses:
    """Filled by a reader of syntax trees, or of compiled code."""

    found: list[Use] = field(default_factory=list)
    #: `.a` for an attribute and `a=` for a parameter that the code itself defines.
    defined: set[str] = field(default_factory=set)

    def add_marker(self, marker: str, reach: Reach) -> None:
        if marker in MARKERS:
            self.found.append(Use(marker, MARKERS[marker], reach))

    def add_import(self, path: str, reach: Reach) -> None:
        """`path` is the dotted name of a module, or of something in one."""
        if path.startswith("transformers.") and (lifetime := names.lifetime(*path.rsplit(".", 1))) != ALWAYS:
            self.found.append(Use(path, lifetime, reach))

    def add_call(self, callee: str, keywords: Collection[str], reach: Reach) -> None:
        is_model = callee == "generate" or not MODEL_KEYWORDS.isdisjoint(keywords)
        for keyword in _WORDS.intersection(keywords):
            self.add_marker(f"{keyword}=", reach)
            self.add_marker(f"{'model' if is_model else callee.removeprefix('model')}({keyword}=", reach)
            self.define(f".{keyword}")  # as a namespace or a dataclass would

    def add_version_test(self, literals: Iterable[object]) -> None:
        """Code that compares transformers' version with a release knows that release."""
        for release in filter(None, map(release_in, literals)):
            self.found.append(Use("transformers.__version__", Lifetime(release), Reach.GUARDED))

    def add_string(self, text: str) -> None:
        """It may name a command's option, or what `hasattr` asks for."""
        if len(text) < 40:
            self.define("." + text.lstrip("-").replace("-", "_"))

    def define(self, name: str) -> None:
        if name.strip(".=") in _WORDS:
            self.defined.add(name)


def release_in(literal: object) -> Release | None:
    found = re.match(r"(\d)\.(\d+)", literal) if isinstance(literal, str) else None
    release = (int(found[1]), int(found[2])) if found else OLDEST
    return min(release, NEWEST) if release > OLDEST and release[0] <= NEWEST[0] else None
