"""Rotary embeddings moved from attention to the model in 4.48, and their settings into `rope_parameters` in 5.0."""

import re

import libcst as cst

from kvcompat import history
from kvcompat.history import migration
from kvcompat_migrate.plan import Plan, Rule, call
from kvcompat_migrate.rules.shared import BY_HAND, restore
from kvcompat_migrate.tree import called, dotted, keywords, positional

_ROTATES_HALVES = re.compile(
    r"\.modeling_(?:llama|mistral|mixtral|qwen[23](?:_moe)?|gemma2?|gpt_neox|falcon|phi3?|stablelm|persimmon|starcoder2"
    r"|olmo|nemotron|jetmoe|phimoe)\."
)
_SCALINGS = {"LinearScaling": "linear", "DynamicNTKScaling": "dynamic"}


def _calls(plan: Plan) -> None:
    if plan.crosses(migration.NO_PAIRS) and not plan.module.roles.is_whole_model:
        restore(plan, ("rotary_emb",))


def _classes(plan: Plan) -> None:
    module = plan.module
    for node, path in module.stock_references:
        if not path.endswith("RotaryEmbedding"):
            continue
        built, outer = module.call_of(node), module.parents[module.parents[node]]
        is_old = plan.crosses(migration.NO_PAIRS)
        if built and module.is_built_from_config(built):
            if plan.crosses(history.VERSION_FIVE) and ("device" in keywords(built) or len(built.args) > 1):
                plan.wrap(node, "old_call")
        elif built and is_old:
            plan.replace(node, "RotaryTable", "RotaryTable")
            for kind in (kind for word, kind in _SCALINGS.items() if word in path):
                plan.add_argument(built, f'scaling="{kind}"')
            if module.is_before(history.FLAT_TABLES):
                plan.add_argument(built, "ndim=4")
                if "gpt_neox" in path:
                    plan.add_argument(built, "whole=True")
        elif isinstance(outer, cst.ClassDef) and is_old:
            plan.leave(outer, "the stock rotary class has lost its old constructor and tables", BY_HAND)
        elif isinstance(outer, cst.Assign) and module.is_stored(node) and is_old:
            plan.replaced.add(node)
            if module.is_before(migration.ANGLES_FROM_MODEL) and module.has(r"Attention2?\.forward *="):
                plan.edit(
                    outer,
                    lambda new: cst.Expr(call("replace_rotary", new.targets[0].target.value, new.value)),
                    "replace_rotary",
                )
            else:
                plan.leave(node, "the model now builds its rotary module from the config", BY_HAND)


def _apply(plan: Plan) -> None:
    module = plan.module
    for node, path in module.stock_references:
        if not path.endswith(".apply_rotary_pos_emb"):
            continue
        use = module.call_of(node)
        if module.is_stored(node) and plan.crosses(history.TABLES_FROM_POSITIONS):
            plan.leave(node, "stock attention now calls `apply_rotary_pos_emb` with rows, and no positions", BY_HAND)
        elif use and "offset" in keywords(use):
            plan.leave(node, "`apply_rotary_pos_emb` no longer takes an offset", "index the tables, and drop it")
        elif use and (len(positional(use)) > 4 or "position_ids" in keywords(use)):
            is_axis = len(positional(use)) == 5 and isinstance(positional(use)[4], cst.Integer)
            if is_axis or not module.may_be_before(history.NO_POSITION_IDS_IN_APPLY):
                continue
            if _ROTATES_HALVES.search(path):
                plan.replace(node, "apply_rotary", "apply_rotary")
            else:
                plan.leave(node, "`apply_rotary_pos_emb` no longer takes positions", "index the tables, and drop them")


def _settings(plan: Plan) -> None:
    module = plan.module
    if not module.may_be_before(history.ROPE_PARAMETERS) or plan.options.target < history.ROPE_PARAMETERS:
        return
    for receiver, _ in module.receivers(migration.ROPE_SETTINGS):
        name = dotted(receiver)
        is_config = re.search("config|cfg", name, re.I) or not re.search(
            r"^self$|args$|attn$|attention$|rotary|^$", name
        )
        if is_config and not module.origin(receiver):
            plan.wrap(receiver, "old_config", is_stamped=False)
    for node in module.all(cst.Subscript):
        if module.stock_name(node.value) == "ROPE_INIT_FUNCTIONS" and not module.is_stored(node):
            plan.replaced.add(node.value)
            plan.edit(node, lambda new: call("rope_function", new.slice[0].slice.value), "rope_function")
    for loading in module.all(cst.Call) if module.is_before(history.ROPE_PARAMETERS) else ():
        if called(loading) == "from_pretrained" and (
            names := sorted(keywords(loading).keys() & migration.ROPE_SETTINGS)
        ):
            plan.leave(
                loading,
                f"`from_pretrained` no longer applies `{names[0]}` to a config",
                "set it on `old_config(config)`, and pass that config",
            )


CALLS = Rule("rotary-calls", "restore attention's own rotary_emb", ("rotary_emb",), _calls)
CLASSES = Rule(
    "rotary-classes", "replace rotary modules that are built from a dimension", ("RotaryEmbedding",), _classes
)
APPLY = Rule("rotary-apply", "keep position_ids in apply_rotary_pos_emb", ("apply_rotary_pos_emb",), _apply)
SETTINGS = Rule(
    "rope-settings",
    "read and write rope_theta and rope_scaling",
    (*sorted(migration.ROPE_SETTINGS), "ROPE_INIT"),
    _settings,
)
