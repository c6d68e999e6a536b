"""`Cache` has a constructor since 4.54, its `update` gets other arguments since 5.4, and some overrides go uncalled."""

import ast

from kvcompat import history
from kvcompat_migrate.analysis.project import Definition
from kvcompat_migrate.plan import Plan, Rule
from kvcompat_migrate.syntax import match


def run(plan: Plan) -> None:
    module = plan.module
    for owner in module.nodes(ast.ClassDef):
        found, methods = Definition(module, owner), match.methods(owner)
        if not found.derives_from("Cache"):
            continue
        plan.join(owner)
        words = match.names_in(owner) | {item.arg for item in ast.walk(owner) if isinstance(item, ast.keyword)}
        if "Cache" in found.stock_bases() and not words & {"layers", "layer_class_to_replicate"}:
            plan.leave(
                owner, "a Cache now keeps its tensors in layer objects", "derive from DynamicCache and use its layers"
            )
        if "get_usable_length" in methods:
            plan.leave(
                methods["get_usable_length"], "models no longer call `get_usable_length`", "override get_mask_sizes"
            )
        if "update" in methods:
            _update(plan, methods["update"])


def _update(plan: Plan, method: match.Function) -> None:
    scope = plan.module.scopes[method]
    for read in scope.reads("cache_kwargs"):
        if not match.calls(plan.module.receiver(read), "update") and plan.target >= history.NO_CACHE_POSITION:
            plan.leave(read, "update() no longer gets sin, cos or cache_position", "compute them in the cache")
    if not method.args.kwarg:
        with plan.needed_from(history.PLAIN_KEYWORD):
            plan.change_parameters(method, append=("**kwargs",))
    if "cache_kwargs" in scope.parameters:
        with plan.needed_from(history.NO_CACHE_POSITION):
            plan.default_to_none(method, "cache_kwargs")


RULE = Rule("cache-subclass", "bring subclasses of Cache in line with what models call", ("Cache)", "Cache,"), run)
