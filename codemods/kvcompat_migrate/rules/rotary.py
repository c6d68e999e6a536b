"""Rotary embeddings moved from attention to the model, take a config, and return positions rather than a table.

A module's own rotary is never swapped for `position_embeddings`: it may use another base than the model does.
"""

import ast

from kvcompat_migrate import releases
from kvcompat_migrate.analysis import attention, families, tables
from kvcompat_migrate.analysis.attention import Era, Forward
from kvcompat_migrate.analysis.tables import RotaryCall
from kvcompat_migrate.plan import Plan, Rule
from kvcompat_migrate.syntax import match
from kvcompat_migrate.syntax.editor import atom

_SCALING = {"LinearScaling": "linear", "DynamicNTKScaling": "dynamic"}
_INTERNALS = ("cos_cached", "sin_cached", "inv_freq", "_set_cos_sin_cache", "max_seq_len_cached")
_UNKNOWN_SHAPE = (
    "cannot tell whether this code expects rotary tables of 2 or 4 dimensions",
    "build them with kvcompat.helpers.RotaryTable, giving ndim",
)

Ranks = dict[ast.Call, int]
"""For each rotary call that is rewritten, the rank of the table that it will return; 3 once it is by position."""


def run(plan: Plan) -> None:
    ranks: Ranks = {}
    for forward in attention.legacy_forwards(plan.module):
        if forward.is_stock and "rotary_emb" not in forward.own_attributes:
            _stock_rotary(plan, forward, ranks)
    for call in plan.module.nodes(ast.Call):
        if tables.is_stock_class(plan.module, call.func) and _has_old_arguments(plan, call):
            _constructor(plan, call, ranks)
    for call in plan.module.nodes(ast.Call):
        if tables.is_stock_apply(plan.module, call):
            _apply(plan, call, ranks)
    _classes(plan)


def _rank(plan: Plan, calls: list[RotaryCall]) -> int | None:
    forwards = [attention.forward_around(plan.module, item.call) for item in calls]
    if forwards and all(forward and forward.era is not Era.TUPLE for forward in forwards):
        return 2
    ranks = {rank for item in calls if item.length for rank in tables.expected_rank(plan.module, item)}
    known = [rank for rank in ranks if rank]
    return 2 if not ranks else known[0] if len(known) == 1 else None


def _stock_rotary(plan: Plan, forward: Forward, ranks: Ranks) -> None:
    module, this = plan.module, forward.this
    calls = {item.call: item for item in tables.rotary_calls(module, forward.scope)}
    for node in forward.attributes():
        if node.attr != "rotary_emb":
            continue
        call = module.call_of(node)
        rotary = calls.get(call) if call else None
        if not rotary or not (rotary.length or rotary.positions):
            plan.leave(node, "attention no longer has `rotary_emb`", "use the position_embeddings that it is passed")
        elif fallback := _fallback(plan, rotary):
            plan.keep_only(fallback, fallback.orelse[0])
            ranks[rotary.call] = 3
        elif _is_plain(plan, forward, rotary):
            if "position_embeddings" not in forward.scope.parameters:
                plan.change_parameters(forward.function, append=("position_embeddings=None",))
            plan.replace(rotary.call, "position_embeddings")
            ranks[rotary.call] = 3
        elif rotary.positions:
            plan.replace(rotary.call, plan.name("rotary_at"), f"({this}, ", rotary.like, ", ", rotary.positions, ")")
            ranks[rotary.call] = 3
        elif (rank := _rank(plan, [rotary])) and rotary.length:
            ending = ", ndim=4)" if rank == 4 else ")"
            plan.replace(rotary.call, plan.name("rotary_table"), f"({this}, ", rotary.like, ", ", rotary.length, ending)
            ranks[rotary.call] = rank
        else:
            plan.leave(rotary.call, *_UNKNOWN_SHAPE)


def _fallback(plan: Plan, rotary: RotaryCall) -> ast.If | None:
    """From 4.43 to 4.47: `if position_embeddings is None: <this call> else: cos, sin = position_embeddings`."""
    test = plan.module.parent(plan.module.statement(rotary.call))
    if not isinstance(test, ast.If) or ast.unparse(test.test) != "position_embeddings is None":
        return None
    is_simple = len(test.orelse) == 1 and match.assignment(test.orelse[0]) and plan.source.code(test).startswith("if")
    return test if is_simple and plan.module.contains(test.body[-1], rotary.call) else None


def _is_plain(plan: Plan, forward: Forward, rotary: RotaryCall) -> bool:
    """Whether the call gives just what the model has already computed for the positions that it passed."""
    module, scope = plan.module, forward.scope
    parents = [module.parent(read) for read in scope.reads("position_ids")]
    changed = any(not match.is_read(item) and isinstance(item, ast.Subscript) for item in parents) or any(
        isinstance(item, ast.Subscript | ast.Attribute) and not _only_reads(plan, item) for item in parents
    )
    if changed or scope.writes("position_ids") or "position_ids" not in scope.parameters:
        return False
    if "position_embeddings" not in scope.parameters and scope.mentions("position_embeddings"):
        return False
    if rotary.positions:
        return match.dotted(rotary.positions) == "position_ids"

    def is_applied(read: ast.Name) -> bool:
        call = module.receiver(read)
        at = match.argument(call, 4, "position_ids") if call and tables.is_stock_apply(module, call) else None
        return match.dotted(at) == "position_ids" or isinstance(module.parent(read), ast.Dict)

    once = bool(rotary.results) and all(len(scope.writes(name)) == 1 for name in rotary.results)
    return once and all(is_applied(read) for name in rotary.results for read in scope.reads(name))


def _only_reads(plan: Plan, node: ast.expr) -> bool:
    while isinstance(parent := plan.module.parent(node), ast.Subscript | ast.Attribute) and parent.value is node:
        node = parent
    return match.is_read(node) and not match.last_name(node).endswith("_")


def _has_old_arguments(plan: Plan, call: ast.Call) -> bool:
    first = match.argument(call, 0, "dim")
    if first is None or match.keyword(call, "config"):
        return False
    spelled = match.last_name(plan.module.resolve(first)) or match.called(plan.module.resolve(first))
    return not any(word in f"{spelled} {match.last_name(first)}".lower() for word in ("config", "cfg"))


def _constructor(plan: Plan, call: ast.Call, ranks: Ranks) -> None:
    module, owner = plan.module, plan.module.owner(call)
    found = match.assignment(module.parent(call))
    name = match.last_name(found[0]) if found else ""
    on_self = owner is not None and found is not None and match.dotted(found[0]).startswith("self.")
    scopes = [scope for scope in module.scopes.values() if not on_self or module.owner(scope.node) is owner]
    calls = [item for scope in scopes for item in tables.rotary_calls(module, scope) if match.called(item.call) == name]
    members = (node for scope in scopes for node in scope.nodes(ast.Attribute) if node.attr in _INTERNALS)
    rank = _rank(plan, calls)
    if owner and on_self:
        plan.join(owner)
    if internal := next((node for node in members if match.last_name(node.value) == name), None):
        plan.leave(internal, f"rotary embeddings no longer have `{internal.attr}`", "call the module instead")
    elif not calls or not rank or match.has_unpacking(call) or match.keyword(call, "rope_type"):
        plan.leave(
            call, "rotary embeddings now take a config, and it is unclear how this one is used", _UNKNOWN_SHAPE[1]
        )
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
        ranks.update({item.call: rank if item.length else 3 for item in calls if item.length or item.positions})


def _apply(plan: Plan, call: ast.Call, ranks: Ranks) -> None:
    """The stock function once indexed the tables by `position_ids`, then ignored it, and now has no such parameter."""
    module = plan.module
    positions, cos, sin = (
        match.argument(call, 4, "position_ids"),
        match.argument(call, 2, "cos"),
        match.argument(call, 3, "sin"),
    )
    if match.keyword(call, "offset"):
        plan.leave(call, "apply_rotary_pos_emb takes no `offset`", "slice the tables yourself")
    if not positions or match.integer(positions) is not None or match.last_name(positions) == "unsqueeze_dim":
        return
    if _stock_model(plan, call) not in families.MODELS:
        return
    scope = module.scope(call)
    sources = [item for item in tables.rotary_calls(module, scope) if match.dotted(cos) in item.results]
    kinds = {ranks.get(item.call) or (3 if item.positions else 0 if item.length else None) for item in sources}
    written = [module.statement(name) for name in scope.writes(match.dotted(cos))]
    others = [item for item in written if item not in [module.statement(source.call) for source in sources]]
    kinds |= {3 if "position_embeddings" in match.names_in(item) else None for item in others}
    if len(call.args) > 5 or not cos or not sin or len(kinds) != 1 or None in kinds and not match.is_none(positions):
        if match.is_none(positions) and len(call.args) <= 5:
            return _drop(plan, call, positions, ranks)
        advice = "pass cos[position_ids] and sin[position_ids] if they are whole tables, and drop the argument"
        return plan.leave(call, "apply_rotary_pos_emb no longer takes position_ids", advice)
    if kinds <= {3, None}:
        return _drop(plan, call, positions, ranks)
    if not any(item.call in ranks or _is_own(plan, item) for item in sources):
        return plan.leave(call, "these rotary tables come from a module that no longer makes them", _UNKNOWN_SHAPE[1])
    for table in (cos, sin):
        # 0 is a table from the user's own class, whose rank is unknown.
        index = {2: ("[",), 4: ("[0, 0, ",), 0: (".reshape(-1, ", table, ".shape[-1])[")}[kinds.copy().pop() or 0]
        plan.replace(table, *atom(table), *index, plan.source.code(positions), "]")
    return plan.change_arguments(call, drop=(positions,))


def _drop(plan: Plan, call: ast.Call, positions: ast.expr, ranks: Ranks) -> None:
    with plan.needed_from(releases.NO_POSITION_IDS_IN_APPLY):
        plan.change_arguments(call, drop=(positions,))


def _is_own(plan: Plan, rotary: RotaryCall) -> bool:
    forward = attention.forward_around(plan.module, rotary.call)
    return forward is not None and (not forward.is_stock or "rotary_emb" in forward.own_attributes)


def _stock_model(plan: Plan, call: ast.Call) -> str:
    return plan.module.origin(call.func).removeprefix("transformers.models.").partition(".")[0]


def _classes(plan: Plan) -> None:
    module = plan.module
    for owner in module.nodes(ast.ClassDef):
        methods = match.methods(owner)
        scope = module.scopes[methods["__init__"]] if "__init__" in methods else None
        is_old = bool(scope and "dim" in scope.parameters) or "_set_cos_sin_cache" in methods
        if is_old and any(tables.is_stock_class(module, base) for base in owner.bases):
            plan.leave(owner, "the stock rotary class has another constructor and no tables", "derive from nn.Module")
    for target in module.nodes(ast.Attribute):
        patched = target.value if target.attr in ("__init__", "forward") else target
        if match.is_read(target) or not module.origin(patched).startswith("transformers."):
            continue
        found = module.definition(module.value_of(target) or target)
        words = match.names_in(module.value_of(target) or target) | (match.names_in(found.node) if found else set())
        if tables.is_stock_class(module, patched) and "config" not in words:
            plan.leave(
                target, "models now build and call their rotary embedding in another way", "port the replacement"
            )
        elif patched.attr == "apply_rotary_pos_emb" if isinstance(patched, ast.Attribute) else False:
            if "position_ids" in words:
                plan.leave(
                    target, "attention no longer passes position_ids to apply_rotary_pos_emb", "port the replacement"
                )


RULE = Rule(
    "rotary",
    "rewrite rotary construction and calls, and apply_rotary_pos_emb",
    ("rotary", "Rotary"),
    run,
    joint=True,
)
