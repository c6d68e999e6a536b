"""Putting things into lists and dictionaries, and taking them out."""

import ast
from collections.abc import Iterator

from kvcompat_migrate.analysis.project import Module
from kvcompat_migrate.syntax import match


def stored(module: Module) -> Iterator[tuple[ast.expr, ast.expr]]:
    """Each container, with a value that is put into it."""
    for item in module.nodes(ast.Subscript):
        if not match.is_read(item) and not match.string(item.slice) and (value := module.value_of(item)):
            yield item.value, value
    for call in module.nodes(ast.Call):
        if match.calls(call, "append", "setdefault") and isinstance(call.func, ast.Attribute) and call.args:
            yield call.func.value, call.args[-1]
    built: list[tuple[ast.expr, ast.expr]] = [(node, node.elt) for node in module.nodes(ast.ListComp)]
    built += [(node, node.value) for node in module.nodes(ast.DictComp)]
    for whole, value in built:
        if target := module.target_of(whole):
            yield target, value


def taken_from(node: ast.AST | None) -> ast.expr | None:
    """The container in `container[key]`, `container.get(key)` or `container.pop()`."""
    if isinstance(node, ast.Subscript) and not isinstance(node.slice, ast.Slice):
        return node.value
    return node.func.value if match.calls(node, "get", "pop") and isinstance(node.func, ast.Attribute) else None


def walked(module: Module, target: ast.expr) -> ast.expr | None:
    """The container in `for target in container`, `container.values()` or, for the second name, `container.items()`."""
    parent = module.parent(target)
    is_second = match.is_pair(parent) and parent.elts[1] is target
    loop = module.parent(parent) if is_second else parent
    if not isinstance(loop, ast.For | ast.comprehension):
        return None
    if match.calls(loop.iter, "items" if is_second else "values") and isinstance(loop.iter.func, ast.Attribute):
        return loop.iter.func.value
    if is_second:
        return match.argument(loop.iter, 0) if match.calls(loop.iter, "enumerate") else None
    return loop.iter
