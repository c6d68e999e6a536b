"""Small questions about single `ast` nodes."""

import ast
from typing import Any, TypeGuard

Function = ast.FunctionDef | ast.AsyncFunctionDef


def dotted(node: ast.AST | None) -> str:
    """`a.b.c` for a chain of attributes on a name, otherwise an empty string."""
    if isinstance(node, ast.Name):
        return node.id
    if isinstance(node, ast.Attribute) and (base := dotted(node.value)):
        return f"{base}.{node.attr}"
    return ""


def last_name(node: ast.AST | None) -> str:
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""


def called(node: ast.AST | None) -> str:
    """The last name of what a call calls, otherwise an empty string."""
    return last_name(node.func) if isinstance(node, ast.Call) else ""


def calls(node: ast.AST | None, *names: str) -> TypeGuard[ast.Call]:
    return called(node) in names


def asks(node: ast.AST | None, *names: str) -> TypeGuard[ast.Call]:
    """Whether this calls `isinstance`, `hasattr` or the like, with both arguments spelled out."""
    return calls(node, *names) and len(node.args) == 2


def integer(node: ast.AST | None) -> int | None:
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        value = integer(node.operand)
        return None if value is None else -value
    return node.value if isinstance(node, ast.Constant) and type(node.value) is int else None


def string(node: ast.AST | None) -> str:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""


def is_none(node: ast.AST | None) -> bool:
    return isinstance(node, ast.Constant) and node.value is None


def is_tuple(node: ast.AST | None, *lengths: int) -> TypeGuard[ast.Tuple]:
    return isinstance(node, ast.Tuple) and len(node.elts) in lengths and not _has_star(node.elts)


def is_pair(node: ast.AST | None) -> TypeGuard[ast.Tuple | ast.List]:
    return isinstance(node, ast.Tuple | ast.List) and len(node.elts) == 2 and not _has_star(node.elts)


def _has_star(items: list[ast.expr]) -> bool:
    return any(isinstance(item, ast.Starred) for item in items)


def is_read(node: ast.AST) -> bool:
    return isinstance(getattr(node, "ctx", None), ast.Load)


def keyword(call: ast.Call, *names: str) -> ast.keyword | None:
    return next((item for item in call.keywords if item.arg in names), None)


def argument(call: ast.Call, position: int, *names: str) -> ast.expr | None:
    if found := keyword(call, *names):
        return found.value
    plain = not _has_star(call.args[: position + 1])
    return call.args[position] if plain and position < len(call.args) else None


def arguments(call: ast.Call) -> list[ast.expr]:
    return [*call.args, *(item.value for item in call.keywords)]


def has_unpacking(call: ast.Call) -> bool:
    return _has_star(call.args) or any(not item.arg for item in call.keywords)


def parameters(function: Function | ast.Lambda) -> list[ast.arg]:
    return [*function.args.posonlyargs, *function.args.args, *function.args.kwonlyargs]


def defaults(function: Function) -> dict[str, ast.expr]:
    spec = function.args
    pairs = [
        *zip(reversed([*spec.posonlyargs, *spec.args]), reversed(spec.defaults), strict=False),
        *zip(spec.kwonlyargs, spec.kw_defaults, strict=True),
    ]
    return {parameter.arg: value for parameter, value in pairs if value}


def methods(owner: ast.ClassDef) -> dict[str, Function]:
    return {item.name: item for item in owner.body if isinstance(item, Function)}


def tested_for_none(node: ast.AST | None) -> tuple[ast.expr, bool] | None:
    """For `x is not None` and its other spellings: `x`, and whether the test holds when `x` is there."""
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not) and (inner := tested_for_none(node.operand)):
        return inner[0], not inner[1]
    if isinstance(node, ast.Compare) and len(node.ops) == 1 and is_none(node.comparators[0]):
        return node.left, isinstance(node.ops[0], ast.IsNot | ast.NotEq)
    return None


def assignment(node: ast.AST | None) -> tuple[ast.expr, ast.expr] | None:
    """The target and value of a plain assignment."""
    if isinstance(node, ast.Assign) and len(node.targets) == 1:
        return node.targets[0], node.value
    if isinstance(node, ast.AnnAssign | ast.NamedExpr) and node.value:
        return node.target, node.value
    return None


def axis_size(node: ast.AST | None) -> tuple[ast.expr, int | None] | None:
    """The tensor and axis in `t.shape[n]`, `t.size(n)` or `t.size()[n]`."""
    if isinstance(node, ast.Subscript):
        shape = node.value.func if calls(node.value, "size") and not arguments(node.value) else node.value
        if isinstance(shape, ast.Attribute) and shape.attr in ("shape", "size"):
            return shape.value, integer(node.slice)
    if calls(node, "size") and isinstance(node.func, ast.Attribute) and (axis := argument(node, 0, "dim")):
        return node.func.value, integer(axis)
    return None


def branches(node: ast.expr) -> list[ast.expr]:
    """The values that a conditional expression may take."""
    if isinstance(node, ast.IfExp):
        return [*branches(node.body), *branches(node.orelse)]
    if isinstance(node, ast.BoolOp):
        return [branch for value in node.values for branch in branches(value)]
    return [node]


def position(node: Any) -> tuple[int, int]:
    return node.lineno, node.col_offset


def same(left: ast.AST, right: ast.AST) -> bool:
    return ast.unparse(left) == ast.unparse(right)


def names_in(node: ast.AST) -> set[str]:
    """Every variable and attribute name under a node."""
    return {name for child in ast.walk(node) if (name := last_name(child))}


def parameter_for(function: Function, call: ast.Call, value: ast.AST) -> str:
    """The name under which a function gets this argument of a call."""
    names = [item.arg for item in parameters(function)]
    if names[:1] in (["self"], ["cls"]) and isinstance(call.func, ast.Attribute):
        names = names[1:]
    return next((name for index, name in enumerate(names) if argument(call, index, name) is value), "")
