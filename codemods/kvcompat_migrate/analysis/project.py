"""The files around the one being migrated, read on demand and never imported."""

import ast
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from kvcompat_migrate import discovery, files
from kvcompat_migrate.syntax import match
from kvcompat_migrate.syntax.tree import Tree

T = TypeVar("T")

_IMPORT = re.compile(r"^[ \t]*(?:from[ \t]+([\w.]+)[ \t]+)?import[ \t]+(\([^)]*|[^\r\n#;]*)", re.MULTILINE)
_ATTENTION = re.compile(r"past_key_value\b|layer_past|self\.layer_idx|Attention\)")
_MAX_REEXPORTS = 8
_STAR_IMPORTED = ("apply_rotary_pos_emb", "LlamaAttention", "MistralAttention", "GPTNeoXAttention", "OPTAttention")


class Module(Tree):
    def __init__(self, text: str, path: Path, project: "Project", root: ast.Module | None = None) -> None:
        super().__init__(text, root)
        self.path, self.project = path, project
        self._memo: dict[Any, Any] = {}

    def memo(self, key: Any, make: Callable[[], T], then: Callable[[T], None] | None = None) -> T:
        """`then` completes the value once it is stored, so that files which import each other do not loop."""
        if key not in self._memo:
            self._memo[key] = make()
            if then:
                then(self._memo[key])
        return self._memo[key]

    def origin(self, node: ast.AST) -> str:
        """Also for the helpers that a star import of a modeling file used to bring."""
        found = super().origin(node)
        if found or not isinstance(node, ast.Name) or node.id not in _STAR_IMPORTED or node.id in self.definitions:
            return found
        stars = [item.module or "" for item in self.nodes(ast.ImportFrom) if item.names[0].name == "*"]
        source = next((name for name in reversed(stars) if ".modeling_" in name), None)
        return f"{source}.{node.id}" if source and not self.home(node).binds(node.id) else ""

    def stock_name(self, node: ast.AST) -> str:
        """What transformers calls this, if it was imported from there."""
        origin = self.origin(node)
        return origin.rpartition(".")[2] if origin.startswith("transformers.") else ""

    def definition(self, node: ast.AST) -> "Definition | None":
        """The project's own class or function that this name, or `self.name`, refers to."""
        if isinstance(node, ast.Name) and node.id in self.definitions and not self.home(node).binds(node.id):
            return Definition(self, self.definitions[node.id])
        if isinstance(node, ast.Attribute) and match.dotted(node.value) == "self" and (owner := self.owner(node)):
            return Definition(self, owner).method(node.attr)
        return self._follow(self.origin(node), _MAX_REEXPORTS)

    def _follow(self, origin: str, hops: int) -> "Definition | None":
        package, dot, name = origin.rpartition(".")
        path = hops and dot and self.project.locate(package if package.strip(".") else package + dot, self.path)
        module = self.project.load(path) if path else None
        if not module:
            return None
        if name in module.definitions:
            return Definition(module, module.definitions[name])
        return module._follow(module.imports.get(name, ""), hops - 1)


class Definition(NamedTuple):
    module: Module
    node: ast.ClassDef | match.Function

    def lineage(self) -> list["Definition"]:
        """A class and those of its bases that the project defines, nearest first."""
        found = [self]
        for module, node in found:
            bases = (module.definition(base) for base in getattr(node, "bases", ()))
            found.extend(base for base in bases if base and base not in found)
        return found

    def stock_bases(self) -> list[str]:
        names = (module.stock_name(base) for module, node in self.lineage() for base in getattr(node, "bases", ()))
        return [name for name in names if name]

    def method(self, name: str) -> "Definition | None":
        for module, node in self.lineage():
            if isinstance(node, ast.ClassDef) and (found := match.methods(node).get(name)):
                return Definition(module, found)
        return None


class Project:
    """The files of a run, and the rest of the repositories that they are in."""

    def __init__(self, paths: Iterable[Path] = ()) -> None:
        self.paths = [Path(os.path.abspath(path)) for path in paths]
        self.load = lru_cache(maxsize=128)(self._load)
        self._offers: dict[Path, bool] = {}
        self._mentions: dict[tuple[str, Path], bool] = {}

    @cached_property
    def neighbours(self) -> list[Path]:
        folders = dict.fromkeys(path.parent for path in self.paths)
        roots = dict.fromkeys(root for folder in folders if (root := discovery.project_root(folder)))
        around = (path for root in roots for path in discovery.walk(root, on_error=lambda error: None))
        return list(dict.fromkeys([*self.paths, *around]))

    def text(self, path: Path) -> str:
        try:
            return files.read(path).code
        except files.UNREADABLE:
            return ""  # it is named when its own turn comes

    def _load(self, path: Path) -> Module | None:
        try:
            return Module(self.text(path), path, self)
        except files.UNREADABLE:
            return None

    @cached_property
    def _by_name(self) -> dict[tuple[str, ...], list[Path]]:
        """Each file under every dotted name that some `sys.path` would give it."""
        found = defaultdict(list)
        for path in self.neighbours:
            parts = _module_parts(path)
            for start in range(len(parts) if path.suffix == ".py" else 0):
                found[parts[start:]].append(path)
        return found

    def locate(self, name: str, importer: Path) -> Path | None:
        """The file that an import means: the nearest of that name, unless several are equally near."""
        level, parts = len(name) - len(name.lstrip(".")), tuple(filter(None, name.split(".")))
        if level:
            base = importer.parents[min(level, len(importer.parents)) - 1].joinpath(*parts)
            return next(filter(os.path.isfile, (Path(f"{base}.py"), base / "__init__.py")), None)
        if parts[:1] in (("transformers",), ("torch",)):
            return None
        candidates = [path for path in self._by_name.get(parts, ()) if path != importer]
        nearness = [len(os.path.commonprefix([path.parts, importer.parts])) for path in candidates]
        best = [path for path, near in zip(candidates, nearness, strict=True) if near == max(nearness)]
        if len(best) == 1 or not candidates:
            return best[0] if best else self._beside(parts, importer)
        return self._beside(parts, importer)

    def _beside(self, parts: tuple[str, ...], importer: Path) -> Path | None:
        path = f"{os.path.join(os.path.dirname(importer), *parts)}.py"
        return Path(path) if parts and os.path.isfile(path) else None

    def imported(self, text: str, importer: Path) -> Iterator[Path]:
        for package, names in _IMPORT.findall(text):
            prefix = package if package.endswith(".") or not package else f"{package}."
            for name in (package, *(prefix + name for name in re.findall(r"(?:^|,)[\s(]*([\w.]+)", names))):
                if name and (path := self.locate(name, importer)):
                    yield path

    def imports_attention(self, text: str, importer: Path) -> bool:
        """Whether a file may import an attention class, or a subclass of one, judging by words alone."""
        return any(map(self._offers_attention, self.imported(text, importer)))

    def _offers_attention(self, path: Path) -> bool:
        if path not in self._offers:
            self._offers[path] = False  # for as long as it takes to find out, in case of a cycle
            text = self.text(path)
            passes_on = "class " in text or path.stem == "__init__"
            self._offers[path] = passes_on and (bool(_ATTENTION.search(text)) or self.imports_attention(text, path))
        return self._offers[path]

    @cached_property
    def _links(self) -> dict[Path, set[Path]]:
        links = defaultdict(set)
        for path in self.neighbours:
            for other in self.imported(self.text(path), path):
                links[path].add(other)
                links[other].add(path)
        return links

    @cached_property
    def _groups(self) -> dict[Path, list[Path]]:
        groups: dict[Path, list[Path]] = {}
        for first in self._links:
            if first not in groups:
                groups[first] = group = [first]
                for member in group:
                    fresh = [path for path in self._links[member] if path not in groups]
                    groups.update(dict.fromkeys(fresh, group))
                    group.extend(fresh)
        return groups

    def mentions(self, module: Module, pattern: str) -> bool:
        """Whether a pattern occurs in this file, or in any that a chain of imports ties to it."""
        if re.search(pattern, module.text, re.MULTILINE):
            return True
        group = self._groups.get(module.path)
        if group and (pattern, group[0]) not in self._mentions:
            self._mentions[pattern, group[0]] = any(re.search(pattern, self.text(p), re.MULTILINE) for p in group)
        return bool(group and self._mentions[pattern, group[0]])


def _module_parts(path: Path) -> tuple[str, ...]:
    return path.parent.parts if path.stem == "__init__" else (*path.parent.parts, path.stem)
