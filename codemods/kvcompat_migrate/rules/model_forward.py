"""Since 5.24 `generate` passes the cache as `cache`, which a model's own forward would swallow or refuse."""

import ast

from kvcompat import history
from kvcompat_migrate.analysis import relevance
from kvcompat_migrate.analysis.project import Definition
from kvcompat_migrate.plan import Plan, Rule
from kvcompat_migrate.rules.attention.attention_signature import other_keyword_line
from kvcompat_migrate.syntax import match
from kvcompat_migrate.syntax.tree import Scope

_OLD = "past_key_values"


def run(plan: Plan) -> None:
    module = plan.module
    if plan.target < history.PLAIN_KEYWORD or relevance.has_tuple_model(module):
        return
    for scope in module.scopes.values():
        function = scope.function
        if (
            not function
            or not {_OLD, "input_ids"} <= scope.parameters.keys()
            or not _is_called_by_transformers(plan, scope)
        ):
            continue
        if "cache" in scope.parameters or "cache" in scope.strings:
            continue
        kwargs = function.args.kwarg.arg if function.args.kwarg else "kwargs"
        if _OLD not in match.defaults(function) or (not function.args.kwarg and scope.mentions(kwargs)):
            plan.leave(function, "generate now passes the cache as `cache`", "rename the parameter")
            continue
        if not function.args.kwarg:
            plan.change_parameters(function, append=("**kwargs",))
        plan.insert_first(function, other_keyword_line(_OLD, kwargs))
        for call in scope.nodes(ast.Call):
            if match.called(call) in ("forward", "model") and any(match.dotted(item) == _OLD for item in call.args[3:]):
                plan.leave(call, "the order of a model's parameters has changed", "pass them by keyword")


def _is_called_by_transformers(plan: Plan, scope: Scope) -> bool:
    module, function = plan.module, scope.function
    assert function
    owner = module.parent(function)
    if isinstance(owner, ast.ClassDef):
        bases = Definition(module, owner).stock_bases()
        generates = any(name.endswith(("CausalLM", "GenerationMixin", "LMHeadModel")) for name in bases)
        has_hook = owner.name.endswith("CausalLM") or "prepare_inputs_for_generation" in match.methods(owner)
        is_inner = any(name.endswith("Model") and not name.endswith("PreTrainedModel") for name in bases)
        return function.name == "forward" and (generates or is_inner or (bool(bases) and has_hook))
    is_called = any(map(module.call_of, module.top.reads(function.name)))
    return next(iter(scope.parameters)) == "self" and "forward" in function.name and not is_called


RULE = Rule("model-forward", "let a model's own forward take the cache under its new keyword", (_OLD,), run)
