"""The `key_cache` and `value_cache` lists became `cache.layers[i].keys` and `.values` in 4.54."""

import ast

from kvcompat_migrate.analysis import attention, caches, families, members
from kvcompat_migrate.plan import Plan, Rule
from kvcompat_migrate.syntax import match

_FIELDS = {"key_cache": "keys", "value_cache": "values"}
_READING_CALLS = ("zip", "enumerate", "list", "tuple", "reversed", "stack", "cat")


def run(plan: Plan) -> None:
    module = plan.module
    for node in members.uses_of(module, *_FIELDS):
        parent, field = module.parent(node), _FIELDS[node.attr]
        is_iterated = isinstance(parent, ast.For | ast.comprehension) and parent.iter is node
        if not match.is_read(node) or isinstance(parent, ast.Attribute):
            plan.leave(node, f"caches ignore a `{node.attr}` list", "use update(), or kvcompat.helpers.write_layer")
        elif isinstance(parent, ast.Subscript) and not isinstance(parent.slice, ast.Slice):
            _item(plan, node, parent, field)
        elif match.calls(parent, "len"):
            _count(plan, node, parent)
        elif (
            is_iterated
            or match.calls(parent, *_READING_CALLS)
            or (isinstance(parent, ast.Subscript) and match.is_read(parent))
        ):
            item = "layer" if "layer" not in match.names_in(node) else "item"
            plan.replace(node, f"[{item}.{field} for {item} in ", node.value, ".layers]")
        elif isinstance(parent, ast.If | ast.IfExp | ast.UnaryOp) and getattr(parent, "test", node) is node:
            plan.replace(node, node.value, ".get_seq_length()")
        else:
            plan.leave(node, f"`{node.attr}` is gone, and this code may change the list", f"use layers[i].{field}")
    for call in members.probes_of(module, *_FIELDS):
        plan.leave(call, f"caches no longer have `{match.string(call.args[1])}`", "use layers[i].keys and .values")


def _item(plan: Plan, node: ast.Attribute, item: ast.Subscript, field: str) -> None:
    module = plan.module
    if isinstance(item.ctx, ast.Del):
        plan.leave(node, f"`{node.attr}` is gone", "use the cache's layers")
        return
    # A sliding layer would go on reporting its old length.
    forward = attention.forward_around(module, node)
    is_safe = (
        match.dotted(node.value) == "self"
        or forward in attention.legacy_forwards(module)
        or not families.may_slide(module)
    )
    is_made_here = caches.flow(module).form(node.value) == caches.Form.BUILT and match.calls(
        module.resolve(node.value), "DynamicCache"
    )
    cache = (
        (node.value,)
        if match.is_read(item) or is_safe or is_made_here
        else (plan.name("keep_all_tokens"), "(", node.value, ")")
    )
    plan.replace(item, *cache, ".layers[", item.slice, f"].{field}")


def _count(plan: Plan, node: ast.Attribute, call: ast.Call) -> None:
    """The lists held only filled layers, while a cache that a model builds has all its layers from the start."""
    if match.dotted(node.value) == "self" or match.calls(plan.module.parent(call), "range"):
        plan.replace(node, node.value, ".layers")
    else:
        plan.replace(node, plan.name("as_pairs"), "(", node.value, ")")


RULE = Rule("cache-lists", "replace key_cache and value_cache with the cache's layers", tuple(_FIELDS), run)
