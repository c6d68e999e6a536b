"""The files of a package. A file is parsed only if a search of its bytes finds something that could matter."""

import os
import re
from collections.abc import Iterator
from functools import cache, cached_property
from pathlib import Path

from kvcompat.dating.evidence.syntax import read_source
from kvcompat.dating.evidence.uses import Uses, release_in
from kvcompat.history import names
from kvcompat.history.markers import MARKERS, MODEL_KEYWORDS
from kvcompat.history.releases import Lifetime

# Whatever may stand between two words. A search that missed a use would let a comment or a line break change a date.
_GAP = rb"(?:[\s\\()]|#[^\n]*\n)*"
_IMPORT = re.compile(
    rb"(transformers(?:[\w.]|[ \t]*\\\r?\n[ \t]*)*)[\s\\]+import\b(\s*\((?:[^)#]|#[^\n]*\n)*|(?:\\\r?\n|.)*)"
)
_MODULE_IMPORT = re.compile(rb"import[\s\\](?:[\w. \t,]|\\\r?\n)*\btransformers(?:\\\r?\n|.)*")
_NAMED = re.compile(rb"""transformers["']""")
_MODEL_CALLS = [re.compile(rb"generate(?!\w)"), *(re.compile(word.encode() + _GAP + b"=") for word in MODEL_KEYWORDS)]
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


def _words(code: bytes) -> list[str]:
    return _WORD.findall(re.sub(rb"#[^\n]*", b"", code).decode("latin-1"))


@cache
def _modules() -> set[str]:
    """Those that have a history, and the packages around them."""
    return {name.rsplit(".", depth)[0] for name in names.sections() for depth in range(name.count(".") + 1)}


class SourceFile:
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
        data, found = self.data, set()
        for marker, lifetime in MARKERS.items():
            words, pattern = _search_for(marker)
            is_there = lifetime not in found and all(map(data.__contains__, words)) and pattern.search(data)
            if is_there and (not marker.startswith("model(") or any(it.search(data) for it in _MODEL_CALLS)):
                found.add(lifetime)
        return found.union(self._imported()) if b"transformers" in data else found

    def _imported(self) -> Iterator[Lifetime]:
        data, has_version = self.data, False
        #: For each module that the file holds, the words that it may go by.
        held = [("transformers", _words(line)) for line in _MODULE_IMPORT.findall(data)]
        for found in _IMPORT.finditer(data):
            if data[data.rfind(b"\n", 0, found.start()) + 1 : found.start()].lstrip()[:1] in (b"#", b">"):
                continue  # a comment, or an example in a docstring
            path, words = ".".join(_words(found[1])), _words(found[2])
            has_version |= "__version__" in words
            yield from (names.lifetime(path, name) for name in (".", *words))
            for index, name in enumerate(words):
                if f"{path}.{name}" in _modules():
                    held.append((f"{path}.{name}", words[index : index + 3 : 2]))  # the second may be its alias
        for path, handles in held:
            chains = (re.findall(it.encode() + rb"((?:" + _GAP + rb"\." + _GAP + rb"\w+)+)", data) for it in handles)
            used = {".", *handles, *(word for found in chains for chain in set(found) for word in _words(chain))}
            has_version |= "__version__" in used
            for module in names.sections():
                if module == path or (module.startswith(path) and module.rpartition(".")[2] in used):
                    yield from filter(None, map(names.lifetimes(module).get, used))
        if has_version or (b"version" in data and _NAMED.search(data)):
            yield from map(Lifetime, filter(None, map(release_in, _VERSION.findall(data.decode("latin-1")))))

    def defines(self, name: str) -> bool:
        """`name` is as in `Uses.defined`."""
        if self._uses is None:
            word = name.strip(".=").replace("_", "[_-]").encode()
            after = rb"(?![\w\[.(])" if name.endswith("=") else rb"(?:" + _GAP + rb"[=,](?!=)|[\s\\]*:|[\"'])"
            if not any(re.search(it, self.data) for it in (word + after, rb"def[\s\\]+" + word)):
                return False
        return name in self.uses.defined


_read: dict[Path, tuple[tuple[int, int], SourceFile]] = {}


def source_at(path: Path) -> SourceFile:
    try:
        status = path.stat()
        stamp = status.st_mtime_ns, status.st_size
        if path not in _read or _read[path][0] != stamp:
            _read[path] = stamp, SourceFile(str(path), path.read_bytes())
    except OSError:  # such as a broken link, which nothing can have imported
        return SourceFile(str(path))
    return _read[path][1]


def sources_in(package: Path, way_down: Path) -> list[SourceFile]:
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
