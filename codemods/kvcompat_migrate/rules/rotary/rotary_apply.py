"""`apply_rotary_pos_emb` once indexed its tables by `position_ids`, then ignored them, and now takes none."""

import ast

from kvcompat import history
from kvcompat_migrate.analysis import attention, families, tables
from kvcompat_migrate.analysis.tables import RotaryCall
from kvcompat_migrate.plan import Plan, Rule
from kvcompat_migrate.syntax import match
from kvcompat_migrate.syntax.editor import atom

_OWN_TABLE = 0  # from a class of the project's, so of either rank


def run(plan: Plan) -> None:
    module = plan.module
    for call in module.nodes(ast.Call):
        if not tables.is_stock_apply(module, call):
            continue
        model = module.origin(call.func).removeprefix("transformers.models.").partition(".")[0]
        positions = match.argument(call, 4, "position_ids")
        is_axis = match.integer(positions) is not None or match.last_name(positions) == "unsqueeze_dim"
        if match.keyword(call, "offset"):
            plan.leave(call, "apply_rotary_pos_emb takes no `offset`", "slice the tables yourself")
        elif positions and not is_axis and model in families.MODELS:
            _rewrite(plan, call, positions)


def _rewrite(plan: Plan, call: ast.Call, positions: ast.expr) -> None:
    cos, sin = match.argument(call, 2, "cos"), match.argument(call, 3, "sin")
    ranks = {tables.BY_POSITION} if match.is_none(positions) else _ranks(plan, call, match.dotted(cos))
    rank = ranks.pop() if len(ranks) == 1 else None
    if rank is None or not cos or not sin or len(call.args) > 5:
        advice = "drop the argument, and pass cos[position_ids] and sin[position_ids] if they are whole tables"
        plan.leave(call, "apply_rotary_pos_emb no longer takes position_ids", advice)
    elif rank == tables.BY_POSITION:
        with plan.needed_from(history.NO_POSITION_IDS_IN_APPLY):
            plan.change_arguments(call, drop=(positions,))
    else:
        for table in (cos, sin):
            index = {2: ("[",), 4: ("[0, 0, ",), _OWN_TABLE: (".reshape(-1, ", table, ".shape[-1])[")}[rank]
            plan.replace(table, *atom(table), *index, plan.source.code(positions), "]")
        plan.change_arguments(call, drop=(positions,))


def _ranks(plan: Plan, call: ast.Call, name: str) -> set[int | None]:
    """The rank that each assignment gives to a variable; None where that is unknown."""
    module, scope = plan.module, plan.module.scope(call)
    sources = {module.statement(item.call): item for item in tables.rotary_calls(module, scope) if name in item.results}
    ranks: set[int | None] = set()
    for statement in map(module.statement, scope.writes(name)):
        if source := sources.get(statement):
            ranks.add(tables.new_ranks(module).get(source.call) or _unchanged_rank(plan, source))
        else:
            ranks.add(tables.BY_POSITION if "position_embeddings" in match.names_in(statement) else None)
    return ranks


def _unchanged_rank(plan: Plan, rotary: RotaryCall) -> int | None:
    forward = attention.forward_around(plan.module, rotary.call)
    is_own = forward is not None and (not forward.is_stock or "rotary_emb" in forward.own_attributes)
    return tables.BY_POSITION if rotary.positions else _OWN_TABLE if rotary.length and is_own else None


RULE = Rule("rotary-apply", "drop position_ids from apply_rotary_pos_emb", ("apply_rotary_pos_emb",), run, joint=True)
