"""The files of a package. A file is parsed only if a search of its bytes finds something that could matter."""

import os
import re
from collections.abc import Iterator
from functools import cache, cached_property
from pathlib import Path

from kvcompat.dating.syntax import read_source
from kvcompat.dating.uses import Uses, release_in
from kvcompat.history import names
from kvcompat.history.markers import MARKERS
from kvcompat.history.releases import Lifetime

# Whatever may stand between two words. A search that missed a use would let a comment or a line break change a date.
_GAP = rb"(?:[\s\\()]|#[^\n]*\n)*"
_IMPORT = re.compile(
    rb"(transformers(?:[\w.]|[ \t]*\\\r?\n[ \t]*)*)[\s\\]+import\b(\s*\((?:[^)#]|#[^\n]*\n)*|(?:\\\r?\n|.)*)"
)
_WORD = re.compile(r"\w+")
_VERSION = re.compile(r"""["'](\d\.\d+)""")


@cache
def _search_for(marker: str) -> tuple[list[bytes], re.Pattern[bytes]]:
    """The words that a file with this marker must have, the rarest first, and a pattern that it must match."""
    words = [word.encode() for word in _WORD.findall(marker.removeprefix("model("))]
    if marker.endswith("=[]"):
        pattern = words[-1] + rb"[^{\[]*\["
    elif marker.endswith("="):
        pattern = words[-1] + rb"(?<!\w" + words[-1] + rb")" + _GAP + b"="
    else:
        pattern = rb"\]" + _GAP + rb"\." + _GAP + words[-1] if "[]." in marker else words[-1]
    return sorted(words, key=len, reverse=True), re.compile(pattern)


class Source:
    """A file, or a stand-in for code that has none."""

    def __init__(self, name: str, data: bytes = b"", uses: Uses | None = None) -> None:
        self.name, self.data, self._uses = name, data, uses

    @property
    def uses(self) -> Uses:
        if self._uses is None:
            self._uses = read_source(self.data)
        return self._uses

    @cached_property
    def candidates(self) -> set[Lifetime]:
        """The lifetimes of all that it uses, and perhaps of more."""
        if self._uses is not None:
            return {use.lifetime for use in self._uses.found}
        searches = ((lifetime, *_search_for(marker)) for marker, lifetime in MARKERS.items())
        data = self.data
        found = {it for it, words, pattern in searches if all(map(data.__contains__, words)) and pattern.search(data)}
        return found.union(self._imported()) if b"transformers" in data else found

    def _imported(self) -> Iterator[Lifetime]:
        has_module = re.search(rb"import\b[^\n]*\btransformers|import[\s\\]+transformers", self.data) is not None
        for module, imported in _IMPORT.findall(self.data):
            path = re.sub(r"[\s\\]", "", module.decode("latin-1"))
            for name in (".", *_WORD.findall(imported.decode("latin-1"))):
                yield names.lifetime(path, name)
                has_module |= name != "." and (name == "models" or f"{path}.{name}" in names.sections())
        if has_module:  # any word may be one of its attributes
            text = self.data.decode("latin-1")
            words = {".", *_WORD.findall(text)}
            for module in (it for it in names.sections() if it.rpartition(".")[2] in words):
                yield from (lifetime for name, lifetime in names.lifetimes(module).items() if name in words)
        if b"version" in self.data:
            yield from map(Lifetime, filter(None, map(release_in, _VERSION.findall(self.data.decode("latin-1")))))

    def defines(self, name: str) -> bool:
        """`name` is as in `Uses.defined`."""
        if self._uses is None:
            word = name.strip(".=").replace("_", "[_-]")
            if not re.search(rf"{word}(?![\w\[.(])|def[\s\\]+{word}".encode(), self.data):
                return False
        return name in self.uses.defined


_read: dict[Path, tuple[tuple[int, int], Source]] = {}


def source_at(path: Path) -> Source:
    try:
        status = path.stat()
        stamp = status.st_mtime_ns, status.st_size
        if path not in _read or _read[path][0] != stamp:
            _read[path] = stamp, Source(str(path), path.read_bytes())
    except OSError:  # such as a broken link, which nothing can have imported
        return Source(str(path))
    return _read[path][1]


def sources_in(package: Path, way_down: Path) -> list[Source]:
    """Folders without an `__init__.py` may hold data or other projects, and count only on the way down to a module."""
    found = []
    for folder, children, files in os.walk(package):
        children[:] = sorted(
            name
            for name in children
            if way_down.is_relative_to(Path(folder, name)) or os.path.isfile(os.path.join(folder, name, "__init__.py"))
        )
        found += [source_at(Path(folder, name)) for name in sorted(files) if name.endswith(".py")]
    return found
