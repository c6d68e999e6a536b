"""Decoder layers now return a tensor and need `position_embeddings`. Code that calls or replaces one is reported."""

import ast
import re

from kvcompat import history
from kvcompat.history.releases import Release
from kvcompat_migrate.analysis import attention, families, relevance, slots
from kvcompat_migrate.analysis.project import Definition
from kvcompat_migrate.plan import Plan, Rule
from kvcompat_migrate.syntax import match
from kvcompat_migrate.syntax.tree import Scope

_OLD_CALL = "this calls a layer or its attention in the old way"
_CONVENTION = "pass the Cache under its new keyword, with position_embeddings, and expect no cache in the result"
_KEYWORD_ENDS: dict[object, Release] = {
    "past_key_value": history.PLURAL_KEYWORD,
    "cache_position": history.NO_CACHE_POSITION,
    "past_key_values": history.PLAIN_KEYWORD,
}


def run(plan: Plan) -> None:
    module = plan.module
    if relevance.has_own_model(module):
        _own_model(plan)
        return
    for call in module.nodes(ast.Call):
        if _calls_stock_layer(plan, call) or _expects_three_values(plan, call):
            plan.leave(call, _OLD_CALL, _CONVENTION)
        elif match.calls(call, "register_forward_hook") and (read := _hook_reads_cache(plan, call)):
            plan.leave(
                read, "attention no longer returns the cache", "register the hook with_kwargs, and take it from them"
            )
    for call in relevance.layer_calls(module):
        is_modern_neox = match.keyword(call, "layer_past") and match.keyword(call, "position_embeddings")
        if not is_modern_neox:
            plan.leave(call, _OLD_CALL, _CONVENTION)
    known = {forward.function for forward in attention.all_forwards(module)}
    for scope in module.scopes.values():
        if (
            not scope.function
            or scope.function in known
            or ("position_embeddings" in scope.parameters and "past_key_value" not in scope.parameters)
        ):
            continue
        if scope.parameters.keys() & {"past_key_value", "layer_past"} and attention.is_layer_forward(scope):
            plan.leave(scope.function, _OLD_CALL, _CONVENTION)
        elif _is_unrecognised_attention(plan, scope, scope.function):
            plan.leave(
                scope.function, "this looks like old attention, in a form that is not rewritten", "port it by hand"
            )
    for constant in module.nodes(ast.Constant):
        if _is_stale_key(plan, constant):
            reason = f"attention no longer gets `{match.string(constant)}` among its keywords"
            plan.leave(constant, reason, "look for both `cache` and `past_key_values`, and use position_ids")


def _is_unrecognised_attention(plan: Plan, scope: Scope, function: match.Function) -> bool:
    """It returns three values, but has another name than `forward`, or does not name its cache."""
    owner = plan.module.parent(function)
    if not isinstance(owner, ast.ClassDef) or not any(match.is_tuple(result, 3) for result in scope.results):
        return False
    if function.name == "forward":
        return any(name in slots.STOCK_CLASSES for name in Definition(plan.module, owner).stock_bases())
    return {"hidden_states", "past_key_value"} <= scope.parameters.keys() and "forward" not in match.methods(owner)


def _calls_stock_layer(plan: Plan, call: ast.Call) -> bool:
    """`layer(hidden, position_ids=...)`, for one of a model's `layers`, with no `position_embeddings`."""
    if (
        not match.keyword(call, "position_ids")
        or match.keyword(call, "position_embeddings")
        or match.has_unpacking(call)
    ):
        return False
    module = plan.module
    layer = module.resolve(call.func)
    loops = (item for item in module.ancestors(call) if isinstance(item, ast.For))
    sources = [layer, *(loop.iter for loop in loops if match.dotted(layer) in match.names_in(loop.target))]
    is_stock = not relevance.has_own_layers(module) and families.models_imported(module) != {"opt"}
    return is_stock and any({"layers", "self_attn"} & match.names_in(source) for source in sources)


def _expects_three_values(plan: Plan, call: ast.Call) -> bool:
    """A wrapper that unpacks what an attention's forward returns."""
    module = plan.module
    function = module.resolve(call.func)
    is_forward = match.last_name(function) == "forward" and re.search("att", ast.unparse(function), re.IGNORECASE)
    owner = module.owner(call)
    is_super = (
        match.calls(call, "forward") and owner and "Attention" in "".join(Definition(module, owner).stock_bases())
    )
    is_attention = is_forward or is_super or match.last_name(function) == "self_attn"
    is_modern = match.keyword(call, "position_embeddings", "cache", "past_key_values")
    return (
        bool(is_attention)
        and not is_modern
        and match.is_tuple(module.target_of(call), 3)
        and not relevance.has_own_layers(module)
    )


def _hook_reads_cache(plan: Plan, call: ast.Call) -> ast.Name | None:
    module = plan.module
    hook = module.definition(call.args[0]) if call.args and "self_attn" in match.names_in(call.func) else None
    scope = module.scopes.get(hook.node) if hook else None
    for read in scope.reads(list(scope.parameters)[-1]) if scope and scope.parameters else ():
        parent = module.parent(read)
        if match.is_tuple(module.target_of(read), 3) or (
            isinstance(parent, ast.Subscript) and match.integer(parent.slice) == 2
        ):
            return read
    return None


def _is_stale_key(plan: Plan, constant: ast.Constant) -> bool:
    """A hook or wrapper that looks in its keywords for one that is no longer passed."""
    if constant.value not in _KEYWORD_ENDS or plan.target < _KEYWORD_ENDS[match.string(constant)]:
        return False
    scope, use = plan.module.scope(constant), plan.module.parent(constant)
    on_attention = bool(scope.parameters.keys() & {"module", "hidden_states"}) and "input_ids" not in scope.parameters
    is_aware = "cache" in {*scope.strings, *scope.parameters}
    is_lookup = isinstance(use, ast.Subscript | ast.Compare | ast.Call) and any(
        "kw" in name for name in match.names_in(use)
    )
    return is_lookup and not is_aware and (on_attention or constant.value == "past_key_value")


def _own_model(plan: Plan) -> None:
    """Its layers are its own business, but `generate` hands the model a `Cache`."""
    if not relevance.has_tuple_model(plan.module):
        return
    for scope in plan.module.scopes.values():
        parents = (plan.module.parent(read) for read in scope.reads("past_key_values"))
        is_forward = scope.function is not None and scope.function.name == "forward"
        if (
            scope.function
            and is_forward
            and any(isinstance(item, ast.Subscript) or match.calls(item, "zip") for item in parents)
        ):
            advice = "port the model as a whole, or run the original with `kvcompat run`"
            plan.leave(scope.function, "this model keeps a tuple cache of its own", advice)


RULE = Rule(
    "layer-calls",
    "report code that calls decoder layers or attention itself",
    (*attention.TRIGGERS, "Attention", "self_attn", "position_ids", ".forward"),
    run,
)
