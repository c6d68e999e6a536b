"""`crop(n)` kept the first n tokens. Since 5.14 it only removes: zero does nothing, and from 5.20 more raises."""

import ast
import re

from kvcompat import history
from kvcompat_migrate.analysis import members
from kvcompat_migrate.plan import Plan, Rule
from kvcompat_migrate.syntax import match

_REMOVAL = re.compile(r"remove|drop|reject|discard|excess|rollback|delta")


def run(plan: Plan) -> None:
    module = plan.module
    for node in members.uses_of(module, "crop"):
        call = module.call_of(node)
        amount = match.argument(call, 0, "max_length", "maximum_length") if call else None
        if not call or not amount or module.definition(node):
            continue
        with plan.needed_from(history.RELATIVE_CROP):
            if not _removes(plan, amount):
                plan.replace(call, plan.name("crop_cache"), "(", node.value, ", ", amount, ")")
            elif call.keywords:
                plan.replace(call.keywords[0], amount)


def _removes(plan: Plan, amount: ast.expr) -> bool:
    """Whether the amount is meant to be negative, which works on every release."""
    value = plan.module.resolve(amount)
    if isinstance(value, ast.BinOp) and isinstance(value.op, ast.Sub):
        return match.calls(plan.module.resolve(value.right), "get_seq_length")
    if match.calls(value, "min"):
        return any(match.integer(item) == 0 for item in value.args)
    return isinstance(value, ast.UnaryOp) or bool(_REMOVAL.search(match.last_name(amount)))


RULE = Rule("cache-crop", "keep the meaning of crop() with a length", (".crop",), run)
