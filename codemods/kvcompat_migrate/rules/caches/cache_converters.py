"""`from_legacy_cache` and `to_legacy_cache` were removed in 5.0."""

import ast

from kvcompat import history
from kvcompat_migrate.analysis import caches, members
from kvcompat_migrate.plan import Plan, Rule
from kvcompat_migrate.syntax import match


def run(plan: Plan) -> None:
    module = plan.module
    for node in members.uses_of(module, "to_legacy_cache"):
        if not module.project.mentions(module, r"def to_legacy_cache\b") and (call := module.call_of(node)):
            plan.replace(call, plan.name("as_pairs"), "(", node.value, ")")
        elif plan.target not in history.LEGACY_CONVERTERS and not module.definition(node):
            plan.leave(node, "the stock caches no longer have `to_legacy_cache`", "use kvcompat.helpers.as_pairs")
    for node in members.uses_of(module, "batch_split", "from_batch_splits"):
        if not module.project.mentions(module, rf"def {node.attr}\b"):
            plan.leave(node, f"`{node.attr}` is gone", "work on kvcompat.helpers.as_pairs, and rebuild with as_cache")
    for node in module.nodes(ast.Attribute):
        if node.attr != "from_legacy_cache" or not caches.is_cache_class(module, node.value):
            continue
        call, own = module.call_of(node), module.definition(node.value)
        if module.stock_name(node.value) == "DynamicCache" and call and not match.has_unpacking(call):
            plan.replace(call, node.value, "(", *match.arguments(call)[:1], ")")
        elif plan.target not in history.LEGACY_CONVERTERS and not (own and own.method(node.attr)):
            plan.leave(node, "`from_legacy_cache` is gone", "build the cache, then call update() for each layer")


RULE = Rule("cache-converters", "replace from_legacy_cache and to_legacy_cache", ("_legacy_cache", "batch_split"), run)
