"""Under sdpa, now the default, attention may get None or a boolean mask. Old attention adds a float one."""

import ast
import re

from kvcompat.history.rewritten import GPT_NEOX
from kvcompat_migrate.analysis import attention
from kvcompat_migrate.analysis.attention import AttentionConvention, Forward
from kvcompat_migrate.plan import Plan, Rule
from kvcompat_migrate.syntax import match

_MASK = "attention_mask"
_FLASH = re.compile(r"flash_?att|unpad_input|_upad_input")


def run(plan: Plan) -> None:
    for forward in attention.legacy_forwards(plan.module):
        if not _reads_given_mask(plan, forward):
            continue
        calls = forward.scope.nodes(ast.Call)
        if flash := next((call for call in calls if _FLASH.search(match.called(call))), None):
            advice = (
                "call ALL_ATTENTION_FUNCTIONS['flash_attention_2'] instead, or run the original with `kvcompat run`"
            )
            plan.leave(flash, "flash attention takes a mask of another form", advice)
        elif forward.family is GPT_NEOX and forward.convention is AttentionConvention.TUPLE:
            # This attention is causal by itself, and only ever got the padding.
            plan.insert_first(forward.function, f"{_MASK} = {plan.name('padding_only')}({_MASK}, {forward.hidden})")
        else:
            arguments = f"{_MASK}, {forward.hidden}, {forward.cache(plan.target)}, {forward.layer_idx}"
            line = f"{_MASK} = {plan.name('additive_mask')}({arguments})"
            knows_none = forward.convention is AttentionConvention.CACHE and any(
                match.keyword(call, "is_causal") for call in calls
            )
            plan.insert_first(forward.function, line + f" if {_MASK} is not None else None" * knows_none)
        for read in forward.scope.reads("cache_position"):
            if attention.is_mask_row(plan.module, read):
                plan.replace(read, ":")


def _reads_given_mask(plan: Plan, forward: Forward) -> bool:
    if _MASK not in forward.scope.parameters or not (reads := forward.scope.reads(_MASK)):
        return False
    first = min(read.lineno for read in reads)
    overwrites = (plan.module.statement(write) for write in forward.scope.writes(_MASK))
    return not any(item in forward.function.body and (item.end_lineno or 0) < first for item in overwrites)


RULE = Rule("attention-mask", "turn a None or boolean mask into the float one", attention.TRIGGERS, run, joint=True)
