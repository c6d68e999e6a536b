"""Take an old attention forward's return statements apart."""

import ast
from dataclasses import dataclass

from kvcompat_migrate.syntax import match
from kvcompat_migrate.syntax.tree import Scope, Tree


@dataclass(frozen=True)
class Exit:
    """A return statement, taken apart."""

    statement: ast.Return
    values: ast.Tuple
    output: ast.expr
    weights: ast.expr | None
    present: ast.expr | None
    #: The statements that build a GPT-NeoX result before it is returned.
    extras: tuple[ast.stmt, ...] = ()


def find_exits(tree: Tree, scope: Scope, is_neox: bool) -> list[Exit] | None:
    """None if any return statement is not understood. GPT-NeoX returns its cache second, the others third."""
    found = [_exit(tree, statement, is_neox) for statement in scope.nodes(ast.Return)]
    return [item for item in found if item] if found and all(found) else None


def _exit(tree: Tree, statement: ast.Return, is_neox: bool) -> Exit | None:
    value = statement.value
    if is_neox:
        if isinstance(value, ast.Name):
            return _grown_exit(tree, statement, value.id)
        if match.is_tuple(value, 2, 3):
            return Exit(statement, value, value.elts[0], (*value.elts[2:], None)[0], value.elts[1])
    elif match.is_tuple(value := _returned(tree, statement), 3):
        return Exit(statement, value, value.elts[0], value.elts[1], value.elts[2])
    return None


def _returned(tree: Tree, statement: ast.Return) -> ast.expr | None:
    """Looks through `outputs = ...` on the line before."""
    block, name = tree.block(statement), match.dotted(statement.value)
    found = match.assignment(block[block.index(statement) - 1])
    is_direct = found is not None and match.dotted(found[0]) == name and len(tree.scope(statement).reads(name)) == 1
    return found[1] if found and is_direct else statement.value


def _grown_exit(tree: Tree, statement: ast.Return, name: str) -> Exit | None:
    """`outputs = (output, present)`, `if output_attentions: outputs += (weights,)`, `return outputs`."""
    block = tree.block(statement)
    extras, weights = block[: block.index(statement)][-2:], None
    if len(extras) == 2 and isinstance(test := extras[1], ast.If) and len(test.body) == 1 and not test.orelse:
        grow = test.body[0]
        if match.dotted(test.test) != "output_attentions" or not isinstance(grow, ast.AugAssign):
            return None
        if match.dotted(grow.target) != name or not match.is_tuple(grow.value, 1):
            return None
        weights = grow.value.elts[0]
    else:
        extras = extras[-1:]
    first = match.assignment(extras[0]) if extras else None
    if not first or match.dotted(first[0]) != name or not match.is_tuple(values := first[1], 2):
        return None
    return Exit(statement, values, values.elts[0], weights, values.elts[1], tuple(extras))
