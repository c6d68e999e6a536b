"""In 5.0 the rope settings moved into `config.rope_parameters`, and `rope_scaling` stopped being None."""

import ast
import re

from kvcompat import history
from kvcompat_migrate.plan import Plan, Rule
from kvcompat_migrate.syntax import match

_HELPERS = {
    "rope_theta": "get_rope_theta",
    "rotary_emb_base": "get_rope_theta",
    "rotary_pct": "get_rotary_pct",
    "rope_scaling": "get_rope_scaling",
}
_SETTERS = {"rope_theta": "set_rope_theta", "rope_scaling": "set_rope_scaling"}
_CONFIG = re.compile(r"(?:^|_)(?:config|cfg|conf)$")


def run(plan: Plan) -> None:
    module = plan.module
    if "rope_parameters" in module.text:
        return  # it knows already
    if plan.target >= history.ROPE_PARAMETERS:
        _default_initialiser(plan)
    with plan.needed_from(history.ROPE_PARAMETERS):
        for node in module.nodes(ast.Attribute):
            if node.attr not in _HELPERS or not _is_config(plan, node.value):
                continue
            if match.is_read(node) and not _is_changed(plan, node):
                plan.replace(node, plan.name(_HELPERS[node.attr]), "(", node.value, ")")
            elif (found := match.assignment(module.parent(node))) and node.attr in _SETTERS:
                plan.replace(module.parent(node), plan.name(_SETTERS[node.attr]), "(", node.value, ", ", found[1], ")")
            elif plan.target >= history.ROPE_PARAMETERS:
                plan.leave(node, f"changing `{node.attr}` no longer does what it did", "update config.rope_parameters")
        for call in module.nodes(ast.Call):
            name = match.string(match.argument(call, 1))
            if (
                not match.calls(call, "getattr", "hasattr")
                or name not in _HELPERS
                or not _is_config(plan, call.args[0])
            ):
                continue
            default = match.argument(call, 2)
            if match.calls(call, "getattr") and name == "rope_scaling" and (not default or match.is_none(default)):
                plan.replace(call, plan.name(_HELPERS[name]), "(", call.args[0], ")")
            elif match.calls(call, "getattr") and name != "rope_scaling":
                plan.replace(
                    call, plan.name(_HELPERS[name]), "(", call.args[0], *((", ", default) if default else ()), ")"
                )
            elif name != "rope_scaling" and plan.target >= history.ROPE_PARAMETERS:
                plan.leave(call, f"configs no longer have `{name}`", f"use kvcompat.helpers.{_HELPERS[name]}")


def _default_initialiser(plan: Plan) -> None:
    module = plan.module
    for lookup in module.nodes(ast.Subscript):
        if match.last_name(lookup.value) == "ROPE_INIT_FUNCTIONS" and module.stock_name(lookup.value):
            may_be_default = "default" in module.scope(lookup).strings
            if may_be_default and "compute_default_rope_parameters" not in module.text:
                plan.leave(lookup, 'ROPE_INIT_FUNCTIONS has no "default" entry', "use the model's stock rotary class")


def _is_config(plan: Plan, node: ast.expr) -> bool:
    module, value = plan.module, plan.module.resolve(node)
    if isinstance(value, ast.Call):
        return "Config" in module.origin(value.func) and module.origin(value.func).startswith("transformers.")
    if isinstance(node, ast.Name) and (parameter := module.home(node).parameters.get(node.id)) and parameter.annotation:
        own = module.definition(parameter.annotation)
        if own and (not own.stock_bases() or _declares_rope(own.node)):
            return False  # a settings class of the project's own
    return any(_CONFIG.search(match.last_name(item)) for item in (node, value))


def _declares_rope(config: ast.ClassDef | match.Function) -> bool:
    """Configs declare their fields since 5.0, and one that is declared keeps its meaning."""
    return any(isinstance(item, ast.AnnAssign) and match.dotted(item.target) in _HELPERS for item in config.body)


def _is_changed(plan: Plan, node: ast.Attribute) -> bool:
    parent = plan.module.parent(node)
    is_stored = isinstance(parent, ast.Subscript) and not match.is_read(parent)
    return is_stored or match.last_name(parent) in ("update", "pop", "setdefault")


RULE = Rule(
    "rope-settings",
    "read and set rope_theta, rope_scaling and rotary_pct on any release",
    (*_HELPERS, "ROPE_INIT_FUNCTIONS"),
    run,
)
