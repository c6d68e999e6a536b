"""Recognise the tuple era's way to grow a cache: concatenate the past, then keep the result."""

import ast
from dataclasses import dataclass

from kvcompat_migrate.analysis.attention import Forward
from kvcompat_migrate.syntax import match

TOKEN_AXES = (2, -2)
_CONCATENATE = ("cat", "concat", "concatenate")


@dataclass(frozen=True)
class Append:
    test: ast.If
    #: The statements of the test's body that `update` replaces.
    cats: tuple[ast.stmt, ...]
    key: str
    value: str
    #: The statement that keeps the pair; None if the return statement makes it.
    store: ast.stmt | None
    present: str


def asks_for_past(forward: Forward, test: ast.expr) -> bool:
    """Whether a test, or the flag that it reads, says that there is a past."""
    if match.dotted(test) == forward.past:
        return True
    found = match.tested_for_none(forward.module.resolve(test))
    return found is not None and found[1] and match.dotted(found[0]) == forward.past


def part_of_past(forward: Forward, node: ast.AST | None) -> int | None:
    """0 for `past[0]`, 1 for `past[1]`."""
    is_part = isinstance(node, ast.Subscript) and match.dotted(node.value) == forward.past
    return match.integer(node.slice) if isinstance(node, ast.Subscript) and is_part else None


def concatenation(node: ast.AST | None) -> tuple[ast.expr, ast.expr, int | None] | None:
    """The two tensors and the axis of a `torch.cat`."""
    if not match.calls(node, *_CONCATENATE) or not match.is_pair(tensors := match.argument(node, 0, "tensors")):
        return None
    return tensors.elts[0], tensors.elts[1], match.integer(match.argument(node, 1, "dim", "axis"))


def find_append(forward: Forward, dead: list[ast.If]) -> Append | None:
    """`dead` lists the branches that never run."""
    module = forward.module
    for test in forward.scope.nodes(ast.If):
        anchor = test
        while (parent := module.parent(anchor)) in dead and isinstance(parent, ast.If):
            anchor = parent
        if anchor not in forward.function.body or not asks_for_past(forward, test.test):
            continue
        shared, cats = test.body[: len(test.orelse)], test.body[len(test.orelse) :]
        if all(map(match.same, shared, test.orelse)) and (names := _appended(forward, cats)):
            store = _store(forward, forward.function.body[forward.function.body.index(anchor) + 1 :], *names)
            earlier = [name for name in forward.scope.writes(forward.past) if name.lineno <= (test.end_lineno or 0)]
            leaves_early = any(exit.statement.lineno < test.lineno for exit in forward.exits or ())
            if store and not earlier and not leaves_early:
                return Append(test, tuple(cats), *names, *store)
    return None


def _appended(forward: Forward, statements: list[ast.stmt]) -> tuple[str, str] | None:
    """The key and value variables, if these statements do nothing but put the past in front of them."""
    aliases: dict[str, int] = {}
    grown: dict[int, str] = {}
    for statement in statements:
        found = match.assignment(statement)
        if not found:
            return None
        target, value = found
        if match.is_pair(target) and match.dotted(value) == forward.past:
            aliases.update({match.dotted(name): index for index, name in enumerate(target.elts)})
            continue
        both = match.is_pair(target) and match.is_pair(value)
        for name, item in zip(target.elts, value.elts, strict=True) if both else [found]:  # type: ignore[attr-defined]
            cat = concatenation(item)
            part = cat and aliases.get(match.dotted(cat[0]), part_of_past(forward, cat[0]))
            if not isinstance(name, ast.Name):
                return None
            if (index := part_of_past(forward, item)) is not None:
                aliases[name.id] = index
            elif cat and part in (0, 1) and part not in grown and cat[2] in TOKEN_AXES and match.same(cat[1], name):
                grown[part] = name.id
            else:
                return None
    uses = (forward.module.statement(read) for alias in aliases for read in forward.scope.reads(alias))
    return (grown[0], grown[1]) if len(grown) == 2 and all(use in statements for use in uses) else None


def _store(forward: Forward, following: list[ast.stmt], key: str, value: str) -> tuple[ast.stmt | None, str] | None:
    exits = forward.exits or []
    returned = {match.dotted(exit.present) for exit in exits}
    for statement in following:
        if (name := _stored_name(forward, statement, key, value)) and returned == {name}:
            return statement, name
        if len(exits) == 1 and forward.module.statement(exits[0].values) is statement:
            return (None, "") if _is_kept_pair(forward, exits[0].present, key, value) else None
        nodes = list(ast.walk(statement))
        rebound = {node.id for node in nodes if isinstance(node, ast.Name) and not match.is_read(node)}
        if rebound & {key, value, forward.past} or any(isinstance(node, ast.Return) for node in nodes):
            return None
    return None


def _stored_name(forward: Forward, statement: ast.stmt, key: str, value: str) -> str:
    if isinstance(statement, ast.If) and _asks_to_cache(forward, statement.test) and len(statement.body) == 1:
        name = _stored_name(forward, statement.body[0], key, value)
        return name if [ast.unparse(item) for item in statement.orelse] in ([], [f"{name} = None"]) else ""
    found = match.assignment(statement)
    return (
        found[0].id if found and isinstance(found[0], ast.Name) and _is_kept_pair(forward, found[1], key, value) else ""
    )


def _is_kept_pair(forward: Forward, node: ast.expr | None, key: str, value: str) -> bool:
    if isinstance(node, ast.IfExp) and _asks_to_cache(forward, node.test) and match.is_none(node.orelse):
        node = node.body
    return match.is_pair(node) and [match.dotted(item) for item in node.elts] == [key, value]


def _asks_to_cache(forward: Forward, test: ast.expr) -> bool:
    spellings = ("use_cache", "use_cache is True", "use_cache == True", f"{forward.this}.is_decoder")
    return ast.unparse(test) in spellings and not forward.scope.writes("use_cache")
