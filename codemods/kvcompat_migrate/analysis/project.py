"""The files around the one being migrated, read on demand and never imported."""

import ast
import os
import re
from collections.abc import Callable, Iterable
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from kvcompat_migrate import discovery, files
from kvcompat_migrate.analysis.imports import ImportGraph
from kvcompat_migrate.syntax import match
from kvcompat_migrate.syntax.tree import Tree, bound_name

T = TypeVar("T")

_MAX_REEXPORTS = 8
_STAR_IMPORTED = ("apply_rotary_pos_emb", "LlamaAttention", "MistralAttention", "GPTNeoXAttention", "OPTAttention")


class Memo:
    def __init__(self) -> None:
        self._memo: dict[Any, Any] = {}

    def memo(self, key: Any, make: Callable[[], T], then: Callable[[T], None] | None = None) -> T:
        """`then` completes the value once it is stored, so that files which import each other do not loop."""
        if key not in self._memo:
            self._memo[key] = make()
            if then:
                then(self._memo[key])
        return self._memo[key]


class Module(Tree, Memo):
    def __init__(self, text: str, path: Path, project: "Project", root: ast.Module | None = None) -> None:
        Tree.__init__(self, text, root)
        Memo.__init__(self)
        self.path, self.project = path, project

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

    def is_optional(self, node: ast.AST) -> bool:
        """Whether the code is prepared for this import, or the name that it brings, to be missing."""
        if isinstance(node, ast.Name):
            imports = (item for item in self.nodes(ast.ImportFrom) if node.id in map(bound_name, item.names))
            return any(map(self.is_optional, imports))
        return any(
            isinstance(item, ast.Try)
            or (isinstance(item, ast.If) and {"hasattr", "__version__"} & match.names_in(item.test))
            for item in self.ancestors(node)
        )

    def definition(self, node: ast.AST) -> "Definition | None":
        """The project's own class or function that this name, or `self.name`, refers to."""
        is_defined = isinstance(node, ast.Name) and node.id in self.definitions and not self.is_shadowed_base(node)
        if isinstance(node, ast.Name) and is_defined and not self.home(node).binds(node.id):
            return Definition(self, self.definitions[node.id])
        if isinstance(node, ast.Attribute) and match.dotted(node.value) == "self" and (owner := self.owner(node)):
            return Definition(self, owner).method(node.attr)
        return self._follow(self.origin(node), _MAX_REEXPORTS)

    def _follow(self, origin: str, hops: int) -> "Definition | None":
        package, dot, name = origin.rpartition(".")
        path = (
            hops
            and dot
            and self.project.graph.locate(package if package.strip(".") else package + dot, self.path.parent)
        )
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

    def derives_from(self, *endings: str) -> bool:
        """Whether one of transformers' classes with a name that ends so is among its bases."""
        return any(name.endswith(endings) for name in self.stock_bases())

    def method(self, name: str) -> "Definition | None":
        for module, node in self.lineage():
            if isinstance(node, ast.ClassDef) and (found := match.methods(node).get(name)):
                return Definition(module, found)
        return None


class Project(Memo):
    """The files of a run, and the rest of the repositories that they are in."""

    def __init__(self, paths: Iterable[Path] = ()) -> None:
        super().__init__()
        self.paths = [Path(os.path.abspath(path)) for path in paths]
        self.load = lru_cache(maxsize=64)(self._load)
        self.text = lru_cache(maxsize=1024)(self._text)

    @cached_property
    def neighbours(self) -> list[Path]:
        folders = dict.fromkeys(path.parent for path in self.paths)
        roots = dict.fromkeys(root for folder in folders if (root := discovery.project_root(folder)))
        around = (path for root in roots for path in discovery.walk(root, on_error=lambda error: None))
        return list(dict.fromkeys([*self.paths, *around]))

    @cached_property
    def graph(self) -> ImportGraph:
        return ImportGraph(self.neighbours, self.text)

    def _text(self, path: Path) -> str:
        try:
            return files.read(path).code
        except files.UNREADABLE:
            return ""  # it is named when its own turn comes

    def _load(self, path: Path) -> Module | None:
        try:
            return Module(self.text(path), path, self)
        except files.UNREADABLE:
            return None

    def mentions(self, module: Module, pattern: str) -> bool:
        """Whether a pattern occurs in this file, or in any that a chain of imports ties to it."""
        search = re.compile(pattern, re.MULTILINE).search
        if module.memo(pattern, lambda: bool(search(module.text))):
            return True
        group = self.graph.groups.get(module.path)
        return bool(group) and self.memo(
            (pattern, id(group)), lambda: any(search(self.text(path)) for path in group or ())
        )
