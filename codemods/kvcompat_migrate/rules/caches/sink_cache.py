"""`SinkCache` stopped working in 4.53. kvcompat has one that needs no patching, if it is given the model's config."""

import ast

from kvcompat_migrate.analysis.project import Module
from kvcompat_migrate.plan import Plan, Rule
from kvcompat_migrate.syntax import match

_NAME = "SinkCache"
_GONE = f"`{_NAME}` is gone from transformers"


def run(plan: Plan) -> None:
    module = plan.module
    for node in module.references():
        if module.stock_name(node) != _NAME or not match.is_read(node) or module.is_optional(node):
            continue
        call = module.call_of(node)
        if isinstance(module.parent(node), ast.ClassDef):
            plan.leave(node, _GONE, "derive from DynamicCache, or run the original with `kvcompat run`")
        elif call and (model := _model_for(module, call)) and not match.has_unpacking(call):
            _swap(plan, node)
            plan.change_arguments(call, append=(f"config={model}.config",))
        elif not call and _is_only_a_type(module, node):
            _swap(plan, node)
        else:
            plan.leave(node, _GONE, f"use kvcompat.{_NAME}(window_length, num_sink_tokens, config=model.config)")


def _swap(plan: Plan, node: ast.expr) -> None:
    plan.replace(node, f"{plan.package('kvcompat')}.{_NAME}")


def _is_only_a_type(module: Module, node: ast.expr) -> bool:
    places = (node, *module.ancestors(node))
    annotations = (getattr(place, field, None) for place in places for field in ("annotation", "returns"))
    return any(item in places for item in annotations) or any(match.calls(place, "isinstance") for place in places)


def _model_for(module: Module, call: ast.Call) -> str | None:
    """The one model that this cache is handed to, if its name already stands for it where the cache is built."""
    scope, target = module.scope(call), module.target_of(call)
    uses = [node for node in scope.references() if target and match.same(node, target)]
    takers = [
        module.receiver(use) for use in (call, *uses) if getattr(module.parent(use), "arg", "") == "past_key_values"
    ]
    models = {_model_called(module, taker) for taker in takers if taker}
    if len(models) != 1 or not (model := models.pop()):
        return None
    writes = (node for node in scope.references() if not match.is_read(node))
    is_set_later = any(
        f"{model}.".startswith(f"{match.dotted(node)}.") and node.lineno >= call.lineno for node in writes
    )
    return None if is_set_later else model


def _model_called(module: Module, call: ast.Call) -> str:
    if isinstance(call.func, ast.Attribute) and call.func.attr in ("generate", "forward"):
        return match.dotted(call.func.value)
    is_model = match.called(call).lower().endswith("model") and not module.definition(call.func)
    return match.dotted(call.func) if is_model and not module.origin(call.func) else ""


RULE = Rule("sink-cache", "replace SinkCache with kvcompat's", (_NAME,), run)
