"""Attention got `cache_position` from 4.38 to 5.3."""

import ast

from kvcompat import history
from kvcompat_migrate.analysis import attention, members
from kvcompat_migrate.analysis.attention import AttentionConvention, Forward
from kvcompat_migrate.plan import Plan, Rule
from kvcompat_migrate.syntax import match

_NAME = "cache_position"


def run(plan: Plan) -> None:
    for forward in attention.forwards(plan.module):
        if _NAME in forward.scope.parameters and not (
            forward.obstacle and forward.convention is not AttentionConvention.INTERFACE
        ):
            with plan.needed_from(history.NO_CACHE_POSITION):
                _supply(plan, forward)


def _supply(plan: Plan, forward: Forward) -> None:
    module, scope = plan.module, forward.scope
    reads = [
        read for read in scope.reads(_NAME) if not _is_passed_on(plan, read) and not attention.is_mask_row(module, read)
    ]
    is_supplied = any(match.calls(module.value_of(write), "new_positions") for write in scope.writes(_NAME))
    if is_supplied or (scope.writes(_NAME) and any(match.tested_for_none(module.parent(read)) for read in reads)):
        return  # it does not rely on being given them
    if forward.convention is AttentionConvention.INTERFACE and plan.target < history.NO_CACHE_POSITION:
        return
    plan.default_to_none(
        forward.function, _NAME, but="use_cache" if forward.convention is not AttentionConvention.INTERFACE else ""
    )
    if reads and (forward.obstacle or members.evicts(module)):
        if plan.target >= history.NO_CACHE_POSITION:
            advice = "use position_ids for the tokens seen, or the cache's get_seq_length for those stored"
            plan.leave(reads[0], "attention no longer gets `cache_position`", advice)
    elif reads:
        # A forward that keeps its keyword keeps its variable.
        cache = forward.past if forward.takes_keyword(plan.target) else forward.cache(plan.target)
        positions = f"{plan.name('new_positions')}({forward.hidden}, {cache}, {forward.layer_idx})"
        first = next(item for item in forward.function.body if module.contains(item, min(reads, key=match.position)))
        updates = [call for call in scope.nodes(ast.Call) if match.calls(call, "update") and call.lineno < first.lineno]
        if updates:
            first = next(
                item for item in forward.function.body if module.contains(item, min(updates, key=match.position))
            )
        plan.insert_before(first, f"{_NAME} = {positions}", above_comments=True)


def _is_passed_on(plan: Plan, read: ast.Name) -> bool:
    """To the cache or to transformers' own attention functions, which no longer look at it."""
    call = plan.module.receiver(read)
    is_stock_call = call is not None and (match.calls(call, "update", "dict") or "interface" in match.called(call))
    return is_stock_call or isinstance(plan.module.parent(read), ast.Dict)


RULE = Rule("cache-position", "compute cache_position where attention still needs it", (_NAME,), run, joint=True)
