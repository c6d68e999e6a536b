"""Write the helpers that a folder uses into one file there, so that it needs no kvcompat."""

import ast
import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from kvcompat import errors

NAME = "kvcompat_helpers"
HEADER = '"""Written by `kvcompat-migrate --vendor` from kvcompat.helpers (Apache-2.0). The next run replaces it."""\n'
_IMPORT = re.compile(rf"from \.?{NAME} import (\([^)]*|[\w, ]+)")


def import_path(path: Path, code: str) -> str:
    """Remote code, like a package's, is imported with its folder."""
    is_remote = path.name.startswith(("modeling_", "configuration_")) or re.search(r"^from \.", code, re.M)
    is_script = path.suffix != ".py" or "__main__" in code
    return f".{NAME}" if is_remote or ((path.parent / "__init__.py").is_file() and not is_script) else NAME


def names_used(texts: Iterable[str]) -> set[str]:
    return {name for text in texts for found in _IMPORT.findall(text) for name in re.findall(r"\w+", found)}


@cache
def _statements(module: str) -> dict[str, ast.stmt]:
    """The top-level statement that binds each name of one of kvcompat's modules."""
    path = Path(errors.__file__).parent.joinpath(*module.split(".")[1:])
    source = (path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_text("utf-8")
    found: dict[str, ast.stmt] = {}
    for statement in ast.parse(source).body:
        for node in [statement] if hasattr(statement, "name") else ast.walk(statement):
            if isinstance(node, ast.alias):
                found[node.asname or node.name] = statement
            elif isinstance(node, ast.FunctionDef | ast.ClassDef):
                found[node.name] = statement
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                found.setdefault(node.id, statement)
    return found


def _is_module(path: str) -> bool:
    place = Path(errors.__file__).parent.joinpath(*path.split(".")[1:])
    return place.is_dir() or place.with_suffix(".py").is_file()


class _Bundle:
    """Each definition comes after those that it uses, under a name that no other has."""

    def __init__(self) -> None:
        self.imports: dict[str, None] = {}
        self.parts: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._written: set[int] = set()

    def _source(self, module: str, name: str) -> tuple[str, str]:
        """Where an imported name is defined. The name is empty for a module."""
        statement = _statements(module).get(name)
        if isinstance(statement, ast.ImportFrom) and (statement.module or "").startswith("kvcompat"):
            home, original = (
                statement.module or "",
                next(it.name for it in statement.names if (it.asname or it.name) == name),
            )
            return (
                (f"{home}.{original}", "")
                if _is_module(f"{home}.{original}") and original not in _statements(home)
                else self._source(home, original)
            )
        return module, name

    def add(self, module: str, name: str) -> str:
        module, name = self._source(module, name)
        statement = _statements(module)[name]
        if isinstance(statement, ast.Import | ast.ImportFrom):
            alias = next(it for it in statement.names if (it.asname or it.name) == name)
            prefix = f"from {statement.module} " if isinstance(statement, ast.ImportFrom) else ""
            self.imports[f"{prefix}import {ast.unparse(alias)}"] = None
            return name
        if (module, name) not in self._names:
            is_taken = name in self._names.values()
            self._names[module, name] = (
                f"{name}_of_{module.removeprefix('kvcompat.').replace('.', '_')}" if is_taken else name
            )
            if id(statement) not in self._written:
                self._written.add(id(statement))
                self.parts.append(ast.unparse(self._linked(module, statement)))
        return self._names[module, name]

    def _linked(self, module: str, statement: ast.stmt) -> ast.AST:
        bundle, known = self, _statements(module)

        class Linker(ast.NodeTransformer):
            local: frozenset[str] = frozenset()

            def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
                outer = self.local
                stored = (it.id for it in ast.walk(node) if isinstance(it, ast.Name) and isinstance(it.ctx, ast.Store))
                self.local |= {*stored, *(it.arg for it in ast.walk(node) if isinstance(it, ast.arg))}
                self.generic_visit(node)
                self.local = outer
                return node

            def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
                if isinstance(node.value, ast.Name) and node.value.id in known and node.value.id not in self.local:
                    home, name = bundle._source(module, node.value.id)
                    if not name:
                        return ast.Name(bundle.add(home, node.attr))
                return self.generic_visit(node)

            def visit_Name(self, node: ast.Name) -> ast.AST:
                return ast.Name(bundle.add(module, node.id)) if node.id in known and node.id not in self.local else node

        linked = Linker().visit(ast.parse(ast.unparse(statement)).body[0])
        if isinstance(linked, ast.FunctionDef | ast.ClassDef):
            linked.name = self.add(module, linked.name)
        return linked


def bundle(names: Iterable[str]) -> str:
    made = _Bundle()
    found = {name: made.add("kvcompat.helpers", name) for name in sorted(names)}
    aliases = [f"{name} = {it}" for name, it in found.items() if it != name]
    imports = "\n".join(sorted(made.imports, key=lambda line: (line.startswith("from"), line)))
    return "\n\n\n".join([f"{HEADER}\nfrom __future__ import annotations\n\n{imports}", *made.parts, *aliases]) + "\n"
