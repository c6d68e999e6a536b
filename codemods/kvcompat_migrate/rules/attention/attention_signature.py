"""Attention returns two values since 4.48, gets keywords it never asked for, and its cache was twice renamed."""

import ast

from kvcompat import history
from kvcompat.history.releases import spell
from kvcompat.history.rewritten import LLAMA
from kvcompat_migrate.analysis import attention, families
from kvcompat_migrate.analysis.attention import AttentionConvention, Forward
from kvcompat_migrate.plan import Plan, Rule
from kvcompat_migrate.syntax import match


def run(plan: Plan) -> None:
    for forward in attention.forwards(plan.module):
        if forward.convention is AttentionConvention.INTERFACE:
            _recent(plan, forward)
            continue
        if forward.owner:
            plan.join(forward.owner)
        if forward.obstacle:
            plan.leave(forward.function, *forward.obstacle)
        else:
            _keyword(plan, forward)
            _other_parameters(plan, forward)
            _returns(plan, forward)


def _recent(plan: Plan, forward: Forward) -> None:
    """Code for 4.48 or later lacks at most the new keyword."""
    keyword, takes_keyword = forward.cache(plan.target), forward.takes_keyword(plan.target)
    if forward.past == "past_key_value" and "past_key_values" in forward.scope.parameters:
        plan.leave(forward.function, "this forward takes the cache under two names", "keep only one")
    elif not takes_keyword and forward.obstacle:
        plan.leave(forward.function, f"this attention does not take the cache as `{keyword}`", "rename the parameter")
    elif not takes_keyword:
        _keyword(plan, forward)


def _keyword(plan: Plan, forward: Forward) -> None:
    function, scope, cache = forward.function, forward.scope, forward.cache(plan.target)
    kwargs = function.args.kwarg.arg if function.args.kwarg else "kwargs"
    if cache != forward.past:
        plan.claim(function, cache)
    if not function.args.kwarg:
        plan.claim(function, kwargs)
        plan.change_parameters(function, append=(f"**{kwargs}",))
    parameter = scope.parameters[forward.past]
    plan.rename(parameter, cache)
    if forward.convention is AttentionConvention.TUPLE:
        _annotate(plan, parameter)
    else:
        for use in (*scope.reads(forward.past), *scope.writes(forward.past)):
            plan.replace(use, cache)
    if forward.past not in match.defaults(function) and cache != "layer_past":
        plan.default_to_none(function, forward.past, but="use_cache")
    if cache != "layer_past":
        plan.insert_first(function, other_keyword_line(cache, kwargs))
    may_slide = families.may_slide(plan.module) or bool(forward.models - families.NEVER_SLIDE)
    if forward.convention is not AttentionConvention.INTERFACE and forward.family is LLAMA and may_slide:
        plan.insert_first(function, f"{plan.name('keep_all_tokens')}({cache})")


def other_keyword_line(keyword: str, kwargs: str) -> str:
    """Without this line, `**kwargs` would swallow the cache on the other side of the rename, with no error."""
    other, when = ("past_key_values", "before") if keyword == "cache" else ("cache", "from")
    return (
        f'{keyword} = {kwargs}.pop("{other}", {keyword})  # its name {when} transformers {spell(history.PLAIN_KEYWORD)}'
    )


def _annotate(plan: Plan, parameter: ast.arg) -> None:
    old = parameter.annotation
    if isinstance(old, ast.Subscript) and match.last_name(old.value) == "Optional":
        old = old.slice
    elif isinstance(old, ast.BinOp) and match.is_none(old.right):
        old = old.left
    if old:
        plan.replace(old, plan.name("Cache", "transformers"))


def _other_parameters(plan: Plan, forward: Forward) -> None:
    function, scope, cache = forward.function, forward.scope, forward.cache(plan.target)
    assert forward.family
    for name in [name for name in scope.parameters if name not in match.defaults(function)]:
        if name not in {*forward.family.passed, forward.past, forward.this, forward.hidden, "use_cache"}:
            plan.default_to_none(function, name, but="use_cache")
    dropped = tuple(name for name in ("padding_mask", "use_cache") if name in scope.parameters)
    if "padding_mask" in dropped and (reads := scope.reads("padding_mask")):
        plan.leave(reads[0], "`padding_mask` is no longer passed", "derive it from attention_mask")
    if "use_cache" in dropped:  # some releases pass False while they cache
        plan.insert_first(function, f"use_cache = {cache} is not None")
    if dropped:
        plan.change_parameters(function, drop=dropped)


def _returns(plan: Plan, forward: Forward) -> None:
    code = plan.source.code
    for exit in forward.exits or ():
        if forward.past != "layer_past":
            plan.keep_elements(exit.values, 2)
            continue
        assert exit.statement.value
        weights = code(exit.weights) if exit.weights else "None"
        if exit.extras and exit.weights:
            weights += " if output_attentions else None"
        plan.replace(exit.statement.value, code(exit.output), ", ", weights)
        plan.delete(*exit.extras)
        if any(match.dotted(node) in (forward.this, forward.past) for node in ast.walk(exit.output)):
            plan.leave(exit.statement, "the output is computed in the result itself", "give it a variable first")
    annotation = forward.function.returns
    if isinstance(annotation, ast.Subscript) and match.is_tuple(annotation.slice, 3):
        plan.keep_elements(annotation.slice, 2)


RULE = Rule(
    "attention-signature",
    "give attention the new cache keyword, **kwargs and two return values",
    attention.TRIGGERS,
    run,
    joint=True,
)
