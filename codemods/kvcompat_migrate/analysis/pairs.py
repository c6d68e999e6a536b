"""Tell code that builds a layer's (key, value) from code that merely summarises one."""

import ast
import re

from kvcompat_migrate.analysis.project import Module
from kvcompat_migrate.syntax import match

SEQUENCE_CALLS = ("list", "tuple")
_SUMMARIES = re.compile(r"shape|size|dtype|device|len|norm|mean|sum|std|var|max|min|numel|nelement|item|tolist|numpy")


def is_layer(module: Module, node: ast.expr, depth: int = 0) -> bool:
    if depth > 4:
        return False
    if match.calls(node := module.resolve(node), *SEQUENCE_CALLS) and len(node.args) == 1:
        node = node.args[0]
    if isinstance(node, ast.Name):
        added = [item for use in module.home(node).reads(node.id) if (item := appended_to(module, use))]
        return bool(added) and all(_is_tensor(module, item) for item in added)
    if isinstance(node, ast.GeneratorExp | ast.ListComp):
        return _is_tensor(module, node.elt)
    if isinstance(node, ast.IfExp):
        return any(is_layer(module, branch, depth + 1) for branch in match.branches(node))
    if isinstance(node, ast.Call):
        return makes_layer(module, node.func, depth + 1)
    return match.is_pair(node) and all(_is_tensor(module, item) for item in node.elts)


def makes_layer(module: Module, function: ast.expr, depth: int = 0) -> bool:
    if isinstance(function, ast.Lambda):
        return is_layer(module, function.body, depth)
    found = module.definition(function)
    scope = found.module.scopes.get(found.node) if found else None
    results = scope.results if scope else []
    return found is not None and any(is_layer(found.module, result, depth) for result in results)


def appended_to(module: Module, sequence: ast.expr) -> ast.expr | None:
    """The item in `sequence.append(item)`, `sequence += (item,)` or `sequence + [item]`."""
    parent = module.parent(sequence)
    if isinstance(parent, ast.Attribute) and parent.attr == "append" and (call := module.call_of(parent)):
        return match.argument(call, 0)
    more = (
        parent.value if isinstance(parent, ast.AugAssign) else parent.right if isinstance(parent, ast.BinOp) else None
    )
    return more.elts[0] if isinstance(more, ast.Tuple | ast.List) and len(more.elts) == 1 else None


def _is_tensor(module: Module, node: ast.expr) -> bool:
    """Whether an expression may still be a whole key or value."""
    if isinstance(value := module.resolve(node), ast.Name) or match.dotted(node) in match.names_in(value):
        return True
    if isinstance(value, ast.BinOp):
        return _is_tensor(module, value.left) or _is_tensor(module, value.right)
    if isinstance(value, ast.Subscript):
        drops_axis = any(match.integer(index) is not None for index in getattr(value.slice, "elts", ()))
        return not drops_axis and _is_tensor(module, value.value)
    if isinstance(value, ast.Call):
        on_tensor = not isinstance(value.func, ast.Attribute) or _is_tensor(module, value.func.value)
        return on_tensor and not _SUMMARIES.fullmatch(match.called(value))
    return isinstance(value, ast.Attribute) and not _SUMMARIES.fullmatch(value.attr)
