"""What a file's neighbours say about it. They are searched as bytes, and never parsed."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

from kvcompat_migrate import discovery, files

_IMPORT = re.compile(r"^[ \t]*(?:from[ \t]+([\w.]+)[ \t]+)?import[ \t]+(\([^)]*|(?:\\\r?\n|.)*)", re.M)
_STOCK_IMPORT = re.compile(r"\b(?:from|import)\s+(?:[\w., ]+,\s*)?(?:transformers|kvcompat)\b")
_PART_OF_TRANSFORMERS = re.compile(r"^from \.\.\.?(?:modeling_utils|configuration_utils|cache_utils) import", re.M)


def imports_transformers(code: str) -> bool:
    return "transformers" in code and bool(_STOCK_IMPORT.search(code))


def is_transformers_itself(path: Path, code: str) -> bool:
    copies = (folder for folder in path.parents if folder.name == "transformers")
    marks = (it / mark for it in copies for mark in ("modeling_utils.py", "src/transformers/modeling_utils.py"))
    return any(it.is_file() for it in marks) or bool(_PART_OF_TRANSFORMERS.search(code))


class Project:
    """The files of a run and of the repositories around them."""

    def __init__(self, paths: Iterable[Path] = ()) -> None:
        self.paths = list(paths)
        self._found: dict[str, bool] = {}

    @cached_property
    def texts(self) -> dict[Path, str]:
        roots = {discovery.project_root(folder) for folder in {path.parent for path in self.paths}}
        around = (path for root in filter(None, roots) for path in discovery.walk(root, lambda error: None))
        texts = {}
        for path in dict.fromkeys((*self.paths, *(it for it in around if it.suffix == ".py"))):
            try:
                texts[path] = files.read(path).code
            except files.UNREADABLE:  # it is reported if it is part of the run
                continue
        return texts

    def has(self, pattern: str) -> bool:
        if pattern not in self._found:
            self._found[pattern] = any(map(re.compile(pattern).search, self.texts.values()))
        return self._found[pattern]

    @cached_property
    def _imports(self) -> dict[Path, set[str]]:
        """Every word in each file's imports, but for those from transformers."""
        found = {path: _IMPORT.findall(text) for path, text in self.texts.items()}
        lines = {
            path: (" ".join(it) for it in its if not it[0].startswith("transformers")) for path, its in found.items()
        }
        return {path: set(re.findall(r"\w+|\*", " ".join(its))) for path, its in lines.items()}

    def takes_from(self, path: Path, name: str) -> bool:
        """Whether another file may import this name from this one."""
        stem = _stem(path)
        return any(stem in words and not words.isdisjoint((name, "*")) for words in self._imports.values())

    @cached_property
    def _tied(self) -> set[Path]:
        named = defaultdict(list)
        for path in self.texts:
            named[_stem(path)].append(path)
        edges = [(path, it) for path, words in self._imports.items() for word in words for it in named.get(word, ())]
        tied: set[Path] = set()
        for direction in (edges, [edge[::-1] for edge in edges]):
            leads = defaultdict(list)
            for start, end in direction:
                leads[start].append(end)
            reached = {path for path, text in self.texts.items() if imports_transformers(text)}
            pending = list(reached)
            while pending:
                new = set(leads[pending.pop()]) - reached
                reached |= new
                pending += new
            tied |= reached
        return tied

    def is_about_transformers(self, path: Path, code: str) -> bool:
        """It imports transformers, or has no network of its own and is tied by imports to a file that does."""
        if imports_transformers(code):
            return True
        if re.search(r"^class \w+\([\w.]*Module\)", code, re.M) and not re.search(r"\.logits\b|\.generate\(", code):
            return False
        return path in self._tied or all(it in code for it in ("past_key_values=", ".past_key_values", ".logits"))


def _stem(path: Path) -> str:
    return path.parent.name if path.stem == "__init__" else path.stem
