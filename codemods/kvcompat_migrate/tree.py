"""A libcst module, indexed once so that rules can look nodes up without visiting it."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache, cached_property
from typing import Any, TypeVar

import libcst as cst

Node = TypeVar("Node", bound=cst.CSTNode)

_LAYOUT = (
    "whitespace",
    "lpar",
    "rpar",
    "comma",
    "dot",
    "equal",
    "bracket",
    "brace",
    "colon",
    "lines",
    "header",
    "footer",
)
_IGNORE = "# kvcompat: ignore"


@cache
def _fields(kind: Any, with_layout: bool) -> tuple[str, ...]:
    names = (field.name for field in dataclasses.fields(kind))
    return tuple(name for name in names if with_layout or not any(word in name for word in _LAYOUT))[::-1]


def dotted(node: Any) -> str:
    """`a.b.c`, or empty if the node is not a chain of names."""
    if isinstance(node, cst.Attribute):
        return (owner := dotted(node.value)) and f"{owner}.{node.attr.value}"
    return node.value if isinstance(node, cst.Name) else ""


def last_name(node: Any) -> str:
    return node.attr.value if isinstance(node, cst.Attribute) else node.value if isinstance(node, cst.Name) else ""


def called(node: Any) -> str:
    return last_name(node.func) if isinstance(node, cst.Call) else ""


def string(node: Any) -> str | None:
    return node.raw_value if isinstance(node, cst.SimpleString) else None


def keywords(call: cst.Call) -> dict[str, cst.BaseExpression]:
    return {arg.keyword.value: arg.value for arg in call.args if arg.keyword}


def positional(call: cst.Call) -> list[cst.BaseExpression]:
    return [arg.value for arg in call.args if not (arg.keyword or arg.star)]


def parameters(function: cst.FunctionDef) -> list[str]:
    params = function.params
    return [it.name.value for it in (*params.posonly_params, *params.params, *params.kwonly_params)]


def index_of(node: Any) -> cst.BaseExpression | None:
    """The `i` of `x[i]`."""
    is_single = isinstance(node, cst.Subscript) and len(node.slice) == 1 and isinstance(node.slice[0].slice, cst.Index)
    return node.slice[0].slice.value if is_single else None


class Tree:
    def __init__(self, root: cst.Module, code: str) -> None:
        self.root, self.code = root, code
        self.parents: dict[Any, Any] = {root: None}
        #: The innermost function around each node, or None.
        self.scopes: dict[Any, Any] = {root: None}
        self._nodes: dict[type, list[Any]] = defaultdict(list)
        with_layout, pending = _IGNORE in code, [root]
        while pending:  # in the order of the source; several times as fast as a visitor, which rebuilds every node
            node: Any = pending.pop()
            self._nodes[type(node)].append(node)
            scope = node if type(node) is cst.FunctionDef else self.scopes[node]
            for name in _fields(node.__class__, with_layout):
                value = getattr(node, name)
                for child in reversed(value) if type(value) in (tuple, list) else (value,):
                    if hasattr(child, "_codegen"):
                        self.parents[child], self.scopes[child] = node, scope
                        pending.append(child)

    def all(self, kind: type[Node]) -> list[Node]:
        return self._nodes[kind]

    def ancestors(self, node: Any) -> Iterator[Any]:
        while (node := self.parents[node]) is not None:
            yield node

    def around(self, node: Any, kinds: Any) -> Any:
        return next((it for it in self.ancestors(node) if isinstance(it, kinds)), None)

    def statement(self, node: Any) -> Any:
        """The line or compound statement that holds a node, and before which another can be put."""
        chain = (node, *self.ancestors(node))
        return next(it for it in chain if isinstance(self.parents[it], cst.IndentedBlock | cst.Module))

    def owner(self, function: Any) -> cst.ClassDef | None:
        """The class of a method."""
        outer = function and self.around(function, (cst.ClassDef, cst.FunctionDef))
        return outer if isinstance(outer, cst.ClassDef) else None

    def call_of(self, node: Any) -> cst.Call | None:
        parent = self.parents[node]
        return parent if isinstance(parent, cst.Call) and parent.func is node else None

    def is_stored(self, node: Any) -> bool:
        parent = self.parents[node]
        if isinstance(parent, cst.Element | cst.StarredElement):
            return self.is_stored(self.parents[parent])
        return isinstance(parent, cst.Del) or getattr(parent, "target", None) is node

    def assigned_to(self, value: Any) -> list[Any]:
        parent = self.parents[value]
        if isinstance(parent, cst.Element) and isinstance(row := self.parents[parent], cst.Tuple):
            rows = (it for it in self.assigned_to(row) if len(getattr(it, "elements", ())) == len(row.elements))
            return [it.elements[row.elements.index(parent)].value for it in rows]
        if isinstance(parent, cst.Assign):
            return [it.target for it in parent.targets]
        return [parent.target] if isinstance(parent, cst.AnnAssign | cst.NamedExpr) and parent.value is value else []

    @cached_property
    def _attributes(self) -> dict[str, list[cst.Attribute]]:
        found = defaultdict(list)
        for node in self.all(cst.Attribute):
            found[node.attr.value].append(node)
        return found

    def attributes(self, *names: str) -> list[cst.Attribute]:
        return [node for name in names for node in self._attributes.get(name, ())]

    def receivers(self, names: Iterable[str]) -> Iterator[tuple[Any, str]]:
        """The `x` and the name of each `x.name`, `getattr(x, "name")` and `hasattr(x, "name")`."""
        yield from ((node.value, node.attr.value) for node in self.attributes(*sorted(names)))
        yield from ((receiver, name) for receiver, name in self._probes if name in names)

    @cached_property
    def _probes(self) -> list[tuple[Any, Any]]:
        calls = (it for it in self.all(cst.Call) if dotted(it.func) in ("getattr", "hasattr", "setattr"))
        return [(it.args[0].value, string(it.args[1].value)) for it in calls if len(it.args) > 1]

    @cached_property
    def variables(self) -> dict[str, list[cst.Name]]:
        """Each use of a name as a variable, outside imports."""
        found = defaultdict(list)
        for node in self.all(cst.Name):
            parent = self.parents[node]
            if all(getattr(parent, label, None) is not node for label in ("attr", "keyword", "name")):
                found[node.value].append(node)
        for name in {dotted(it.module).partition(".")[0] for it in self.all(cst.ImportFrom)} | self.imports.keys():
            found[name] = [it for it in found[name] if not self.around(it, (cst.Import, cst.ImportFrom))]
        return found

    @cached_property
    def _chains(self) -> dict[tuple[Any, str], list[Any]]:
        found = defaultdict(list)
        for node in (*(it for uses in self.variables.values() for it in uses), *self.all(cst.Attribute)):
            found[self.scopes[node], dotted(node)].append(node)
        return found

    def uses(self, scope: Any, chain: str) -> list[Any]:
        """Of a name or a chain of names, within one function or at the top level."""
        return self._chains.get((scope, chain), []) if chain else []

    @cached_property
    def imports(self) -> dict[str, str]:
        """The dotted path of each imported name."""
        found = {}
        for plain in self.all(cst.Import):
            for alias in plain.names:
                top = dotted(alias.name).partition(".")[0]
                found[alias.evaluated_alias or top] = dotted(alias.name) if alias.asname else top
        for node, alias in self.from_imports():
            path = f"{'.' * len(node.relative)}{dotted(node.module)}.{dotted(alias.name)}"
            found[alias.evaluated_alias or dotted(alias.name)] = path
        return found

    def from_imports(self) -> Iterator[tuple[cst.ImportFrom, cst.ImportAlias]]:
        for node in self.all(cst.ImportFrom):
            yield from ((node, alias) for alias in (() if isinstance(node.names, cst.ImportStar) else node.names))

    def origin(self, node: Any) -> str:
        top, dot, rest = dotted(node).partition(".")
        return f"{self.imports[top]}{dot}{rest}" if top in self.imports else ""

    def stock_name(self, node: Any) -> str:
        """What transformers calls this, if it is imported from there."""
        origin = self.origin(node)
        return origin.rpartition(".")[2] if origin.startswith("transformers.") else ""

    @cached_property
    def stock_references(self) -> list[tuple[Any, str]]:
        """Each name, or attribute of one, that leads into transformers, with its path."""
        found = []
        for name, path in self.imports.items():
            for node in self.variables[name] if f"{path}.".startswith("transformers.") else ():
                chain: Any = node
                while dotted(chain):
                    found.append((chain, self.origin(chain)))
                    chain = self.parents[chain]
        return found

    @cached_property
    def _ignored(self) -> set[Any]:
        holders = (self.parents[self.parents[it]] for it in self.all(cst.Comment) if _IGNORE in it.value)
        return {
            self.statement(self.parents[it] if isinstance(it, cst.IndentedBlock) else it)
            for it in holders
            if it is not self.root
        }

    def is_ignored(self, node: Any) -> bool:
        if not self._ignored:
            return False
        outer = (it for it in self.ancestors(node) if isinstance(it, cst.FunctionDef | cst.ClassDef))
        return not self._ignored.isdisjoint((self.statement(node), *outer))

    @cached_property
    def _order(self) -> dict[Any, int]:
        return {node: place for place, node in enumerate(self.all(cst.SimpleStatementLine))}

    def is_after(self, node: Any, other: Any) -> bool:
        """Whether a node is on the same line as another, or on a later one."""
        return self._order.get(self.statement(node), -1) >= self._order.get(self.statement(other), 0)
