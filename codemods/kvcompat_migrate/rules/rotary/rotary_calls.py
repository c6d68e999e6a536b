"""The stock attention has no `rotary_emb` since 4.48: the model computes `position_embeddings` for all layers."""

import ast

from kvcompat_migrate.analysis import attention, tables
from kvcompat_migrate.analysis.attention import Forward
from kvcompat_migrate.analysis.tables import RotaryCall
from kvcompat_migrate.plan import Plan, Rule
from kvcompat_migrate.syntax import match


def run(plan: Plan) -> None:
    for forward in attention.legacy_forwards(plan.module):
        if forward.is_stock and "rotary_emb" not in forward.own_attributes:
            _stock_rotary(plan, forward)


def _stock_rotary(plan: Plan, forward: Forward) -> None:
    module, this = plan.module, forward.this
    ranks = tables.new_ranks(module)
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
            ranks[rotary.call] = tables.BY_POSITION
        elif _is_plain(plan, forward, rotary):
            if "position_embeddings" not in forward.scope.parameters:
                plan.change_parameters(forward.function, append=("position_embeddings=None",))
            plan.replace(rotary.call, "position_embeddings")
            ranks[rotary.call] = tables.BY_POSITION
        elif rotary.positions:
            plan.replace(rotary.call, plan.name("rotary_at"), f"({this}, ", rotary.like, ", ", rotary.positions, ")")
            ranks[rotary.call] = tables.BY_POSITION
        elif (rank := tables.rank_for(module, [rotary])) and rotary.length:
            ending = ", ndim=4)" if rank == 4 else ")"
            plan.replace(rotary.call, plan.name("rotary_table"), f"({this}, ", rotary.like, ", ", rotary.length, ending)
            ranks[rotary.call] = rank
        else:
            plan.leave(
                rotary.call, "cannot tell whether this code expects rotary tables of 2 or 4 dimensions", tables.BY_HAND
            )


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


RULE = Rule("rotary-calls", "replace the stock attention's rotary_emb", ("rotary_emb",), run, joint=True)
