"""Decoder layers now return a tensor and need `position_embeddings`. Code that calls or replaces one is reported."""

import ast

from kvcompat_migrate.analysis import attention, relevance
from kvcompat_migrate.plan import Plan, Rule
from kvcompat_migrate.syntax import match

_CONVENTION = "pass the Cache under its new keyword, with position_embeddings, and expect no cache in the result"


def run(plan: Plan) -> None:
    module = plan.module
    if relevance.has_own_model(module):
        _own_model(plan)
        return
    for call in relevance.layer_calls(module):
        is_modern_neox = match.keyword(call, "layer_past") and match.keyword(call, "position_embeddings")
        if not is_modern_neox:
            plan.leave(call, "this calls a layer or its attention in the old way", _CONVENTION)
    for scope in module.scopes.values():
        if scope.function and "past_key_value" in scope.parameters and attention.is_layer_forward(scope):
            plan.leave(scope.function, "this calls a layer or its attention in the old way", _CONVENTION)
    for constant in module.nodes(ast.Constant):
        if constant.value == "past_key_value" and _is_key_of_keywords(plan, constant):
            plan.leave(
                constant, "the cache is no longer passed as `past_key_value`", "look for `cache` and `past_key_values`"
            )


def _is_key_of_keywords(plan: Plan, constant: ast.Constant) -> bool:
    statement = plan.module.statement(constant)
    words = {match.string(node) for node in plan.module.scope(constant).nodes(ast.Constant)}
    header = getattr(statement, "test", statement)
    return any("kw" in name for name in match.names_in(header)) and "cache" not in words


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
            advice = "port the model as a whole, or load it under kvcompat.install"
            plan.leave(scope.function, "this model keeps a tuple cache of its own", advice)


RULE = Rule("layer-calls", "report code that calls decoder layers or attention itself", attention.TRIGGERS, run)
