"""One file's syntax tree, indexed in a single walk: parents, scopes, variables and imports."""

import ast
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import Any, TypeVar

from kvcompat_migrate.syntax import match
from kvcompat_migrate.syntax.source import Source, parse

N = TypeVar("N", bound=ast.AST)

_LEAVES = (ast.expr_context, ast.operator, ast.cmpop, ast.boolop, ast.unaryop)


class Scope:
    """A function or the module. Comprehensions, lambdas and class bodies count as part of what encloses them."""

    def __init__(self, node: match.Function | ast.Module, outer: "Scope | None") -> None:
        self.node, self.outer = node, outer
        self.function = None if isinstance(node, ast.Module) else node
        self.parameters = {item.arg: item for item in match.parameters(self.function)} if self.function else {}
        self.inner: list[Scope] = []
        self.by_type: dict[type, list[Any]] = defaultdict(list)

    def nodes(self, kind: type[N]) -> list[N]:
        return self.by_type.get(kind, [])

    def references(self) -> list[ast.Name | ast.Attribute]:
        return [*self.nodes(ast.Name), *self.nodes(ast.Attribute)]

    def nested(self) -> list["Scope"]:
        """This scope and all those inside it."""
        scopes = [self]
        for scope in scopes:
            scopes.extend(scope.inner)
        return scopes

    @property
    def strings(self) -> set[str]:
        return set(map(match.string, self.nodes(ast.Constant)))

    @property
    def members(self) -> set[str]:
        """The attributes that it names, on any object."""
        return {node.attr for node in self.nodes(ast.Attribute)}

    @property
    def results(self) -> list[ast.expr]:
        return [statement.value for statement in self.nodes(ast.Return) if statement.value]

    def _names(self, read: bool) -> dict[str, list[ast.Name]]:
        found = defaultdict(list)
        for name in self.nodes(ast.Name):
            if isinstance(name.ctx, ast.Load) is read:
                found[name.id].append(name)
        return dict(found)

    @cached_property
    def _read(self) -> dict[str, list[ast.Name]]:
        found = self._names(read=True)
        for inner in self.inner:
            for variable in inner._read.keys() - inner._bound:
                found.setdefault(variable, []).extend(inner._read[variable])
        return found

    @cached_property
    def written(self) -> dict[str, list[ast.Name]]:
        return self._names(read=False)

    @cached_property
    def _bound(self) -> set[str]:
        statements: list[ast.Global | ast.Nonlocal] = [*self.nodes(ast.Global), *self.nodes(ast.Nonlocal)]
        declared = {name for statement in statements for name in statement.names}
        return {*self.parameters, *self.written} - declared

    def reads(self, variable: str) -> list[ast.Name]:
        """Also the reads that nested functions make of it."""
        return self._read.get(variable, [])

    def writes(self, variable: str) -> list[ast.Name]:
        return self.written.get(variable, [])

    def binds(self, variable: str) -> bool:
        return variable in self._bound

    def mentions(self, variable: str) -> bool:
        return self.binds(variable) or bool(self.reads(variable))


class Tree:
    def __init__(self, text: str, root: ast.Module | None = None) -> None:
        self.text, self.source, self.root = text, Source(text), root or parse(text)
        self.top = Scope(self.root, None)
        self.scopes: dict[ast.AST, Scope] = {self.root: self.top}
        self._parents: dict[ast.AST, ast.AST] = {}
        self._homes: dict[ast.AST, Scope] = {self.root: self.top}
        self._by_type: dict[type, list[Any]] = {}
        self._index(self.root, self.top)

    def _index(self, node: ast.AST, scope: Scope) -> None:
        for field in node._fields:
            value = getattr(node, field, None)
            for child in value if type(value) is list else (value,):
                if not isinstance(child, ast.AST) or isinstance(child, _LEAVES):
                    continue
                self._parents[child], self._homes[child] = node, scope
                scope.by_type[type(child)].append(child)
                if isinstance(child, match.Function):
                    self.scopes[child] = inner = Scope(child, scope)
                    scope.inner.append(inner)
                    self._index(child, inner)
                else:
                    self._index(child, scope)

    def nodes(self, kind: type[N]) -> list[N]:
        if kind not in self._by_type:
            self._by_type[kind] = [node for scope in self.scopes.values() for node in scope.nodes(kind)]
        return self._by_type[kind]

    def references(self) -> list[ast.Name | ast.Attribute]:
        return [*self.nodes(ast.Name), *self.nodes(ast.Attribute)]

    def within(self, owner: ast.ClassDef, kind: type[N]) -> list[N]:
        """The nodes in the methods of a class."""
        methods = (self.scopes[method] for method in owner.body if method in self.scopes)
        return [node for method in methods for scope in method.nested() for node in scope.nodes(kind)]

    def parent(self, node: ast.AST) -> ast.AST:
        return self._parents.get(node, self.root)

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self._parents:
            node = self._parents[node]
            yield node

    def contains(self, outer: ast.AST, node: ast.AST) -> bool:
        return node is outer or outer in self.ancestors(node)

    def scope(self, node: ast.AST) -> Scope:
        return self._homes[node]

    def statement(self, node: ast.AST) -> ast.stmt:
        while not isinstance(node, ast.stmt):
            node = self._parents[node]
        return node

    def block(self, statement: ast.stmt) -> list[ast.stmt]:
        parent = self._parents[statement]
        return next(
            body for name in ("body", "orelse", "finalbody") if statement in (body := getattr(parent, name, []))
        )

    def owner(self, node: ast.AST) -> ast.ClassDef | None:
        return next((item for item in self.ancestors(node) if isinstance(item, ast.ClassDef)), None)

    def call_of(self, node: ast.AST) -> ast.Call | None:
        """The call that calls this node."""
        parent = self.parent(node)
        return parent if isinstance(parent, ast.Call) and parent.func is node else None

    def receiver(self, node: ast.AST) -> ast.Call | None:
        """The call that gets this node as an argument."""
        parent = self.parent(node)
        call = self.parent(parent) if isinstance(parent, ast.keyword) else parent
        return call if isinstance(call, ast.Call) and call.func is not node else None

    def tests_above(self, node: ast.AST) -> list[ast.If | ast.IfExp]:
        return [item for item in self.ancestors(node) if isinstance(item, ast.If | ast.IfExp)]

    def value_of(self, target: ast.AST) -> ast.expr | None:
        """What an assignment gives to this target, where the source spells it out."""
        parent = self.parent(target)
        if isinstance(parent, ast.Assign | ast.AnnAssign | ast.NamedExpr) and parent.value is not target:
            return parent.value
        if isinstance(parent, ast.Tuple | ast.List):
            whole = self.value_of(parent)
            if isinstance(whole, ast.Tuple | ast.List) and len(whole.elts) == len(parent.elts):
                return whole.elts[parent.elts.index(target)]  # type: ignore[arg-type]
        return None

    def target_of(self, value: ast.AST) -> ast.expr | None:
        """What an assignment gives this value to."""
        parent = self.parent(value)
        if isinstance(parent, ast.Tuple | ast.List):
            whole = self.target_of(parent)
            is_parallel = isinstance(whole, ast.Tuple | ast.List) and len(whole.elts) == len(parent.elts)
            return whole.elts[parent.elts.index(value)] if is_parallel else None  # type: ignore[arg-type, union-attr]
        found = match.assignment(parent)
        return found[0] if found and found[1] is value else None

    def resolve(self, node: ast.expr) -> ast.expr:
        """Look through variables that are assigned exactly once."""
        seen = set()
        while isinstance(node, ast.Name) and node not in seen:
            seen.add(node)
            scope = self.home(node)
            writes = scope.writes(node.id)
            if len(writes) != 1 or node.id in scope.parameters:
                break
            node = self.value_of(writes[0]) or node
        return node

    def home(self, name: ast.Name) -> Scope:
        """The scope that this variable belongs to."""
        scope = self.scope(name)
        while scope.outer and not scope.binds(name.id):
            scope = scope.outer
        return scope

    @cached_property
    def imports(self) -> dict[str, str]:
        """The dotted origin of each imported name; relative ones keep their leading dots."""
        found = {}
        for plain in self.nodes(ast.Import):
            for alias in plain.names:
                found[bound_name(alias)] = alias.name if alias.asname else bound_name(alias)
        for statement in self.nodes(ast.ImportFrom):
            prefix = "." * statement.level + (f"{statement.module}." if statement.module else "")
            found.update({bound_name(alias): prefix + alias.name for alias in statement.names})
        return found

    @cached_property
    def definitions(self) -> dict[str, ast.ClassDef | match.Function]:
        """The functions and classes that are not methods, by name."""
        nodes: list[Any] = [*self.nodes(ast.ClassDef), *self.nodes(ast.FunctionDef), *self.nodes(ast.AsyncFunctionDef)]
        return {node.name: node for node in nodes if not isinstance(self.parent(node), ast.ClassDef)}

    def is_shadowed_base(self, name: ast.Name) -> bool:
        """In `class Attention(Attention)`, the base is still the imported class."""
        return self.parent(name) is self.definitions.get(name.id) and name.id in self.imports

    def origin(self, node: ast.AST) -> str:
        """The dotted path that an imported name, or an attribute of one, stands for."""
        if isinstance(node, ast.Attribute):
            return f"{base}.{node.attr}" if (base := self.origin(node.value)) else ""
        if not isinstance(node, ast.Name) or (node.id in self.definitions and not self.is_shadowed_base(node)):
            return ""
        if node.id in self.imports:
            scope = self.home(node)
            return "" if scope.function and scope.binds(node.id) else self.imports[node.id]
        value = self.resolve(node)
        return self.origin(value) if match.dotted(value).partition(".")[0] in self.imports else ""


def bound_name(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]
