"""Whether a variable's value is read again after a given statement."""

import ast
from collections.abc import Iterable

from kvcompat_migrate.syntax import match
from kvcompat_migrate.syntax.tree import Tree

_LOOPS = (ast.For, ast.AsyncFor, ast.While)


def later_reads(tree: Tree, statement: ast.stmt, variable: str) -> tuple[list[ast.expr], bool]:
    """The reads that may see the value which a dotted name has here, and whether that value outlives the function."""
    reads: list[ast.expr] = []
    if _rebinds(statement, variable):
        return reads, False
    while not isinstance(statement, ast.Return):
        block, parent = tree.block(statement), tree.parent(statement)
        following = block[block.index(statement) + 1 :]
        if not _scan(following, variable, reads):
            return reads, False
        if any(isinstance(item, ast.Return | ast.Raise) for item in following):
            break
        breaks = any(isinstance(item, ast.Break) for item in following)
        if isinstance(parent, _LOOPS) and block is parent.body and not breaks and not _rebinds(parent, variable):
            _scan(block, variable, reads)
        if isinstance(parent, ast.Module | match.Function):
            break
        statement = tree.statement(parent)
    return reads, True


def _scan(statements: Iterable[ast.stmt], variable: str, reads: list[ast.expr]) -> bool:
    """Collect reads until the variable is rebound. Returns whether its value may still be there at the end."""
    for statement in statements:
        if isinstance(statement, ast.If):
            reads += _reads(statement.test, variable)
            if not any([_scan(statement.body, variable, reads), _scan(statement.orelse, variable, reads)]):
                return False
        elif isinstance(statement, (*_LOOPS, ast.With, ast.Try)):
            for header in (getattr(statement, name, None) for name in ("iter", "test")):
                reads += _reads(header, variable) if header else []
            if not _scan(statement.body, variable, reads) and not isinstance(statement, _LOOPS):
                return False
        elif not isinstance(statement, match.Function | ast.ClassDef):
            reads += _reads(statement, variable)
            if _rebinds(statement, variable):
                return False
    return True


def _reads(node: ast.AST, variable: str) -> list[ast.expr]:
    found = (item for item in ast.walk(node) if isinstance(item, ast.Name | ast.Attribute))
    return [item for item in found if match.is_read(item) and match.dotted(item) == variable]


def _rebinds(statement: ast.stmt, variable: str) -> bool:
    targets = [*getattr(statement, "targets", ()), *filter(None, [getattr(statement, "target", None)])]
    names = (match.dotted(node) for target in targets for node in ast.walk(target) if not match.is_read(node))
    return any(name and f"{variable}.".startswith(f"{name}.") for name in names)
