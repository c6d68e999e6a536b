"""Which of the project's files import which, judged from their text alone."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cache, cached_property
from pathlib import Path

_IMPORT = re.compile(r"(?:\bfrom[ \t]+([\w.]+)[ \t]+)?\bimport[ \t]+(\([^)]*|[^\r\n#;]*)")
_IMPORT_LINE = re.compile(r"^[ \t]*(?=from |import )", re.MULTILINE)
_NAME = re.compile(r"(?:^|,)[\s(]*([\w.]+)")
_NEVER_LOCAL = ("torch", "transformers")


class ImportGraph:
    def __init__(self, paths: list[Path], text: Callable[[Path], str]) -> None:
        self._paths, self._text = paths, text
        self.locate = cache(self._locate)
        self.imports_of = cache(lambda path: self.imports_in(text(path), path))
        self._listing = cache(_listing)

    @cached_property
    def _by_name(self) -> dict[tuple[tuple[str, ...], tuple[str, ...]], list[Path]]:
        """Each file under every dotted name that some `sys.path` would give it, and every folder above that name."""
        found = defaultdict(list)
        for path in self._paths:
            parts = path.parent.parts if path.stem == "__init__" else (*path.parent.parts, path.stem)
            for start in range(max(1, len(parts) - 6), len(parts) if path.suffix == ".py" else 0):
                for depth in range(start + 1):
                    found[parts[:depth], parts[start:]].append(path)
        return found

    def _locate(self, name: str, folder: Path) -> Path | None:
        """The file that an import in this folder means: the nearest of that name, unless several are equally near."""
        level, parts = len(name) - len(name.lstrip(".")), tuple(filter(None, name.split(".")))
        if level:
            return self._below(str([folder, *folder.parents][min(level - 1, len(folder.parents))]), parts)
        if not parts or parts[0] in _NEVER_LOCAL:
            return None
        if beside := self._below(str(folder), parts):
            return beside
        places = (folder.parts[:depth] for depth in range(len(folder.parts), -1, -1))
        nearest = next((found for place in places if (found := self._by_name.get((place, parts)))), [])
        return nearest[0] if len(nearest) == 1 else None

    def _below(self, folder: str, parts: tuple[str, ...]) -> Path | None:
        for index, part in enumerate(parts):
            if index == len(parts) - 1 and f"{part}.py" in self._listing(folder):
                return Path(folder, f"{part}.py")
            if part not in self._listing(folder):
                return None
            folder = os.path.join(folder, part)
        return Path(folder, "__init__.py") if "__init__.py" in self._listing(folder) else None

    def imports_in(self, text: str, importer: Path) -> list[Path]:
        names = set()
        for line in _IMPORT_LINE.finditer(text):
            if statement := _IMPORT.match(text, line.end()):
                package, listed = statement[1] or "", _NAME.findall(statement[2])
                prefix = package if package.endswith(".") or not package else f"{package}."
                names.update([package, *(prefix + name for name in listed)])
        folder = importer.parent
        found = (self.locate(name, folder) for name in sorted(names) if name.partition(".")[0] not in _NEVER_LOCAL)
        return [path for path in dict.fromkeys(found) if path and path != importer]

    @cached_property
    def _importers(self) -> dict[Path, list[Path]]:
        importers = defaultdict(list)
        for path in self._paths:
            for other in self.imports_of(path):
                importers[other].append(path)
        return importers

    def dependants(self, paths: Iterable[Path]) -> dict[Path, Path]:
        """Every file that imports one of these, directly or not, and which one."""
        origins = {path: path for path in paths}
        queue = list(origins)
        for path in queue:
            fresh = [importer for importer in self._importers.get(path, ()) if importer not in origins]
            origins.update(dict.fromkeys(fresh, origins[path]))
            queue.extend(fresh)
        return origins

    @cached_property
    def groups(self) -> dict[Path, list[Path]]:
        """For each file, all that a chain of imports ties to it, in either direction."""
        groups: dict[Path, list[Path]] = {}
        for first in self._paths:
            if first not in groups:
                groups[first] = group = [first]
                for member in group:
                    linked = dict.fromkeys((*self.imports_of(member), *self._importers.get(member, ())))
                    fresh = [path for path in linked if path not in groups]
                    groups.update(dict.fromkeys(fresh, group))
                    group.extend(fresh)
        return groups


def _listing(folder: str) -> frozenset[str]:
    try:
        return frozenset(os.listdir(folder))
    except OSError:
        return frozenset()
