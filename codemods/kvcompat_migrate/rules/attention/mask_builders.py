"""The private mask builders are gone, and the keywords of the public one have changed."""

import ast

from kvcompat import history
from kvcompat_migrate.analysis.project import Definition
from kvcompat_migrate.plan import Plan, Rule
from kvcompat_migrate.syntax import match

_FUNCTIONS = {"_make_causal_mask": "make_causal_mask", "_expand_mask": "expand_mask"}
_ADDITIVE_MODELS = (".llama.", ".opt.", ".mistral.", ".bart.")
_METHODS = ("_prepare_decoder_attention_mask", "_update_causal_mask")
_OWN_MASK = "pass the model a 4-D mask of your own"
_PUBLIC = ("create_causal_mask", "create_sliding_window_causal_mask")


def run(plan: Plan) -> None:
    module = plan.module
    spellings = {*_FUNCTIONS, *_METHODS, *(name for name, origin in module.imports.items() if origin.endswith("_mask"))}
    for node in module.references():
        if match.last_name(node) not in spellings:
            continue
        origin = module.origin(node)
        name = origin.rpartition(".")[2] if origin.startswith("transformers.models.") else ""
        if name in _FUNCTIONS and match.is_read(node) and any(model in origin for model in _ADDITIVE_MODELS):
            plan.replace(node, plan.name(_FUNCTIONS[name]))
        elif name in _FUNCTIONS:
            plan.leave(node, f"`{name}` is gone", _OWN_MASK)
        elif isinstance(node, ast.Attribute) and node.attr in _METHODS:
            _method(plan, node)
    for owner in module.nodes(ast.ClassDef):
        for name, method in match.methods(owner).items():
            is_called = name in _METHODS and any(match.calls(call, name) for call in module.nodes(ast.Call))
            if name in _METHODS and not is_called and Definition(module, owner).stock_bases():
                plan.leave(method, f"models no longer call `{name}`", _OWN_MASK)
    for call in module.nodes(ast.Call):
        if call.keywords and module.stock_name(call.func) in _PUBLIC:
            _keywords(plan, call)


def _method(plan: Plan, node: ast.Attribute) -> None:
    module = plan.module
    if not match.is_read(node):
        plan.leave(node, f"models no longer call `{node.attr}`", _OWN_MASK)
    elif module.definition(node) or module.project.mentions(module, rf"def {node.attr}\b"):
        return
    elif (
        node.attr == "_prepare_decoder_attention_mask"
        and (call := module.call_of(node))
        and len(match.arguments(call)) == 4
    ):
        plan.replace(node, plan.name("decoder_mask"))
    else:
        plan.leave(node, f"`{node.attr}` is gone", "use transformers.masking_utils.create_causal_mask")


def _keywords(plan: Plan, call: ast.Call) -> None:
    if plan.target >= history.INPUTS_EMBEDS_IN_MASKS and (old := match.keyword(call, "input_embeds")):
        plan.rename(old, "inputs_embeds")
    if plan.target >= history.NO_CACHE_POSITION_IN_MASKS and (old := match.keyword(call, "cache_position")):
        plan.change_arguments(call, drop=(old,))


RULE = Rule("mask-builders", "replace the old mask builders", (*_FUNCTIONS, *_METHODS, *_PUBLIC), run)
