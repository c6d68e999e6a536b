"""The private helpers of `generate` came and went, and its hooks now get other arguments."""

import ast

from kvcompat import history
from kvcompat_migrate.analysis import relevance
from kvcompat_migrate.analysis.project import Definition
from kvcompat_migrate.plan import Plan, Rule
from kvcompat_migrate.syntax import match
from kvcompat_migrate.syntax.editor import atom
from kvcompat_migrate.syntax.tree import Scope

_PREPARE, _UPDATE = "prepare_inputs_for_generation", "_update_model_kwargs_for_generation"
_EXTRACT, _CROP = "_extract_past_from_model_output", "_crop_past_key_values"
_GONE = {
    **dict.fromkeys(
        ("greedy_search", "_greedy_search", "beam_search", "beam_sample", "assisted_decoding"), "call generate"
    ),
    **dict.fromkeys(("_extend_attention_mask", "_extend_token_type_ids"), "extend it with torch.cat"),
    "_get_logits_warper": "_get_logits_processor includes the warpers",
    "_get_initial_cache_position": "pass position_ids instead",
}
_OLD_SIGNS = {"seen_tokens", "get_max_length", "get_max_cache_shape", "cumsum", "shape", "size"}


def run(plan: Plan) -> None:
    module = plan.module
    for scope in module.scopes.values():
        if scope.function:
            _hook(plan, scope, scope.function)
    for owner in module.nodes(ast.ClassDef):
        bases = Definition(module, owner).stock_bases() if _PREPARE in match.methods(owner) else []
        has_mixin = any("Generation" in match.last_name(base) for base in owner.bases)
        if bases and all(name.endswith("PreTrainedModel") for name in bases) and not has_mixin:
            # PreTrainedModel brought `generate` along until 4.51.
            plan.replace(owner.bases[-1], owner.bases[-1], ", ", plan.name("GenerationMixin", "transformers"))
    for call in module.nodes(ast.Call):
        name = module.stock_name(call.func) or (match.called(call) if isinstance(call.func, ast.Attribute) else "")
        if name in (_EXTRACT, _CROP, _UPDATE, _PREPARE, *_GONE) and not _is_own(plan, call, name):
            _call(plan, call, name)


def _is_own(plan: Plan, call: ast.Call, name: str) -> bool:
    module = plan.module
    if module.stock_name(call.func):
        return False
    return bool(module.definition(call.func)) or (name in _GONE and module.project.mentions(module, rf"def {name}\b"))


def _call(plan: Plan, call: ast.Call, name: str) -> None:
    if name in _GONE:
        if name != "_get_initial_cache_position" or plan.target >= history.NO_CACHE_POSITION:
            plan.leave(call, f"`{name}` is gone", _GONE[name])
    elif name == _EXTRACT and (outputs := match.argument(call, 0, "outputs")):
        found = match.assignment(plan.module.parent(call))
        with_name = found is not None and match.is_pair(found[0])  # from 4.42 it also returned the keyword
        keyword = f'"{history.cache_keyword(plan.target)}", ' * with_name
        plan.replace(call, keyword, *atom(outputs), ".past_key_values")
    elif name == _CROP and not relevance.has_tuple_model(plan.module):
        cache, length = (
            match.argument(call, 1, "past_key_values"),
            match.argument(call, 2, "max_length", "maximum_length"),
        )
        if cache and length:
            plan.replace(call, plan.name("crop_cache"), "(", cache, ", ", length, ")")
        else:
            plan.leave(call, f"`{name}` is gone", "use kvcompat.helpers.crop_cache")
    elif name == _UPDATE and (old := match.keyword(call, "standardize_cache_format")):
        plan.change_arguments(call, drop=(old,))
    elif name == _PREPARE and _is_hand_written_loop(plan, call):
        reason = f"`{_PREPARE}` no longer crops the ids to the cache by itself"
        plan.leave(call, reason, "call the model with just the new tokens")


def _is_hand_written_loop(plan: Plan, call: ast.Call) -> bool:
    scope = plan.module.scope(call)
    in_loop = any(isinstance(item, ast.For | ast.While) for item in plan.module.ancestors(call))
    words = {item.arg for item in scope.nodes(ast.keyword)} | scope.strings
    is_recent = bool(words & {"next_sequence_length", "is_first_iteration"}) or (
        "cache_position" in words and plan.target < history.NO_CACHE_POSITION
    )
    return in_loop and not is_recent


def _hook(plan: Plan, scope: Scope, function: match.Function) -> None:
    names = scope.parameters.keys()
    is_prepare = "prepare_inputs" in function.name or _is_assigned_to(plan, function, _PREPARE)
    if (
        is_prepare
        and "past_key_values" in names
        and not names & {"next_sequence_length", "is_first_iteration", "cache"}
    ):
        words = scope.members
        crops = any(isinstance(plan.module.parent(read), ast.Subscript) for read in scope.reads("input_ids"))
        is_current = (
            "cache_position" in names and plan.target < history.NO_CACHE_POSITION and "seen_tokens" not in words
        )
        if (crops or words & _OLD_SIGNS) and not is_current:
            reason = (
                f"`{_PREPARE}` now gets an empty cache on the first step, full-length positions, and at times no mask"
            )
            plan.leave(function, reason, "delete it, or call super() and adjust the result")
        elif plan.target >= history.PLAIN_KEYWORD:
            plan.leave(function, f"`{_PREPARE}` now gets the cache as `cache`", "rename the parameter")
    elif (function.name == _UPDATE or _is_assigned_to(plan, function, _UPDATE)) and not any(
        match.calls(call, _UPDATE) for call in scope.nodes(ast.Call)
    ):
        if "standardize_cache_format" in names or "past_key_values" in scope.strings:
            reason = f"`{_UPDATE}` now also advances the positions, and may get no mask"
            plan.leave(function, reason, "call super() and adjust the result")
    elif function.name in (_EXTRACT, *_GONE) and isinstance(plan.module.parent(function), ast.ClassDef):
        is_stock = any(map(plan.module.stock_name, getattr(plan.module.parent(function), "bases", ())))
        if is_stock and not any(match.calls(call, function.name) for call in plan.module.nodes(ast.Call)):
            plan.leave(
                function, f"generate no longer calls `{function.name}`", "pass generate a custom_generate function"
            )


def _is_assigned_to(plan: Plan, function: match.Function, hook: str) -> bool:
    statements = (plan.module.statement(read) for read in plan.module.top.reads(function.name))
    return any((found := match.assignment(item)) and match.last_name(found[0]) == hook for item in statements)


RULE = Rule(
    "generate-hooks",
    "replace the private helpers of generate, and report its old hooks",
    ("prepare_inputs", _UPDATE, _EXTRACT, _CROP, *_GONE),
    run,
)
