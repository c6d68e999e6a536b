"""Names that can no longer be imported. An unused import is deleted; a use is reported."""

import ast
from collections.abc import Iterator

from kvcompat.history.advice import advice_for
from kvcompat_migrate.analysis import tables
from kvcompat_migrate.plan import Plan, Rule
from kvcompat_migrate.syntax import match
from kvcompat_migrate.syntax.tree import bound_name

_REWRITTEN_ELSEWHERE = ("_make_causal_mask", "_expand_mask", "_crop_past_key_values")


def run(plan: Plan) -> None:
    module = plan.module
    roots = {name for name, origin in module.imports.items() if origin.partition(".")[0] == "transformers"}
    for node in (item for name in module.nodes(ast.Name) if name.id in roots for item in _chain(plan, name)):
        origin = module.origin(node)
        advice, name = advice_for(origin, plan.target), origin.rpartition(".")[2]
        if not advice or name == "SinkCache":  # which has a rule of its own
            continue
        is_rewritten = module.call_of(node) and (name in _REWRITTEN_ELSEWHERE or tables.is_stock_class(module, node))
        if not is_rewritten and not module.is_optional(node):
            plan.leave(node, f"`{name}` is gone from transformers", advice)
    for plain in module.nodes(ast.Import):
        for alias in plain.names:
            if (advice := advice_for(alias.name, plan.target)) and not module.is_optional(plain):
                plan.leave(plain, f"`{alias.name}` is gone", advice)
    for statement in module.nodes(ast.ImportFrom):
        if (
            (statement.module or "").startswith("transformers")
            and not statement.level
            and not module.is_optional(statement)
        ):
            _import(plan, statement)


def _chain(plan: Plan, node: ast.expr) -> Iterator[ast.expr]:
    """`a`, `a.b`, `a.b.c`."""
    yield node
    if isinstance(parent := plan.module.parent(node), ast.Attribute):
        yield from _chain(plan, parent)


def _import(plan: Plan, statement: ast.ImportFrom) -> None:
    module = plan.module
    if statement.names[0].name == "*" and ".modeling_" in (statement.module or ""):
        plan.leave(
            statement, "`import *` now gives only the public classes of a model", "import each name that you use"
        )
    for alias in statement.names:
        advice, name = advice_for(f"{statement.module}.{alias.name}", plan.target), bound_name(alias)
        if not advice or any(item.id == name for item in module.nodes(ast.Name)):
            continue
        if module.path.name == "__init__.py" or name in map(match.string, module.nodes(ast.Constant)):
            plan.leave(statement, f"`{alias.name}` is gone from transformers", advice)
        else:
            plan.drop_import(statement, name)


RULE = Rule("removed-names", "delete unused imports of removed names, and report uses", ("transformers",), run)
