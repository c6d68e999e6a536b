"""The rotary classes now take a config, and return the given positions rather than a table.

A module's own rotary is never swapped for `position_embeddings`: it may use another base than the model does.
"""

import ast

from kvcompat_migrate.analysis import tables
from kvcompat_migrate.plan import Plan, Rule
from kvcompat_migrate.syntax import match

_SCALING = {"LinearScaling": "linear", "DynamicNTKScaling": "dynamic"}
_INTERNALS = ("cos_cached", "sin_cached", "inv_freq", "_set_cos_sin_cache", "max_seq_len_cached")


def run(plan: Plan) -> None:
    module = plan.module
    for call in module.nodes(ast.Call):
        if tables.builds_stock_rotary(module, call) and _has_old_arguments(plan, call):
            _constructor(plan, call)
    for owner in module.nodes(ast.ClassDef):
        _subclass(plan, owner)
    for target in module.nodes(ast.Attribute):
        if not match.is_read(target):
            _patch(plan, target)


def _has_old_arguments(plan: Plan, call: ast.Call) -> bool:
    first = match.argument(call, 0, "dim")
    if first is None or match.keyword(call, "config"):
        return False
    spelled = match.last_name(plan.module.resolve(first)) or match.called(plan.module.resolve(first))
    return not any(word in f"{spelled} {match.last_name(first)}".lower() for word in ("config", "cfg"))


def _constructor(plan: Plan, call: ast.Call) -> None:
    module, owner = plan.module, plan.module.owner(call)
    found = match.assignment(module.parent(call))
    name = match.last_name(found[0]) if found else ""
    on_self = owner is not None and found is not None and match.dotted(found[0]).startswith("self.")
    scopes = [scope for scope in module.scopes.values() if not on_self or module.owner(scope.node) is owner]
    calls = [item for scope in scopes for item in tables.rotary_calls(module, scope) if match.called(item.call) == name]
    members = (node for scope in scopes for node in scope.nodes(ast.Attribute) if node.attr in _INTERNALS)
    rank = tables.rank_for(module, calls)
    if owner and on_self:
        plan.join(owner)
    if internal := next((node for node in members if match.last_name(node.value) == name), None):
        plan.leave(internal, f"rotary embeddings no longer have `{internal.attr}`", "call the module instead")
    elif not calls or not rank or match.has_unpacking(call) or match.keyword(call, "rope_type"):
        plan.leave(call, "rotary embeddings now take a config, and it is unclear how this one is used", tables.BY_HAND)
    else:
        stock = module.stock_name(call.func) or match.called(call)
        scaling = next((kind for word, kind in _SCALING.items() if word in stock), None)
        extra = (f'scaling="{scaling}"',) * bool(scaling) + ("ndim=4",) * (rank == 4)
        votes = {vote for item in calls if item.length for vote in tables.expected_rank(module, item)}
        is_old_neox = ".gpt_neox." in module.origin(call.func) and 2 not in votes and any(item.length for item in calls)
        extra += ("whole=True",) * is_old_neox
        plan.replace(call.func, plan.name("RotaryTable"))
        if extra:
            plan.change_arguments(call, append=extra)
        tables.new_ranks(module).update(
            {item.call: rank if item.length else tables.BY_POSITION for item in calls if item.length or item.positions}
        )


def _subclass(plan: Plan, owner: ast.ClassDef) -> None:
    methods = match.methods(owner)
    takes_dim = "__init__" in methods and "dim" in plan.module.scopes[methods["__init__"]].parameters
    if (takes_dim or "_set_cos_sin_cache" in methods) and any(
        tables.is_stock_class(plan.module, b) for b in owner.bases
    ):
        plan.leave(owner, "the stock rotary class has another constructor and no tables", "derive from nn.Module")


def _patch(plan: Plan, target: ast.Attribute) -> None:
    """An assignment that puts the project's rotary code in the place of transformers' own."""
    module = plan.module
    patched = target.value if target.attr in ("__init__", "forward") else target
    if not module.stock_name(patched):
        return
    value = module.value_of(target) or target
    replacements = filter(None, (module.definition(node) for node in ast.walk(value) if isinstance(node, ast.Name)))
    words = match.names_in(value).union(*(match.names_in(found.node) for found in replacements))
    if tables.is_stock_class(module, patched) and "config" not in words:
        plan.leave(target, "models now build and call their rotary embedding in another way", "port the replacement")
    elif module.stock_name(patched) == "apply_rotary_pos_emb" and "position_ids" in words:
        plan.leave(target, "attention no longer passes position_ids to apply_rotary_pos_emb", "port the replacement")


RULE = Rule(
    "rotary-classes", "replace rotary embeddings that are built from a dimension", ("Rotary", "rotary"), run, joint=True
)
