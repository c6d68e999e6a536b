"""Attention and layers: their keywords, masks, results and attributes have all changed since 4.33."""

import re
from collections.abc import Collection

import libcst as cst

from kvcompat import history
from kvcompat.history import migration
from kvcompat.history.families import past_of
from kvcompat_migrate.analysis.caches import KEYWORD
from kvcompat_migrate.analysis.roles import ATTENTION_NAMES, STOCK_BLOCK, cache_parameter
from kvcompat_migrate.plan import Plan, Rule, call
from kvcompat_migrate.rules.shared import BY_HAND, leave_dead_patches, restore, rewrites_keyword_only
from kvcompat_migrate.tree import called, dotted, index_of, keywords, last_name, parameters

_CACHE_WORDS = ("past_key_value", "layer_past")
_JOINT = {"attention-mask", "tuple-cache", "cache-position"}
_PRIVATE = ("_shape", "_attn", "_split_heads", "_merge_heads", "_init_rope", "_flash_attention_forward")
_OF_ATTENTION = ("q_proj", "o_proj", "layer_idx", "head_dim", "num_key_value_groups", "query_key_value")


def _takes_pair(plan: Plan, block: cst.FunctionDef) -> bool:
    found = plan.module.roles.takes_pair(block)
    change = migration.LAYER_PAST_IS_CACHE if cache_parameter(block) == "layer_past" else history.CACHE_CLASSES
    return plan.module.is_before(change) if found is None else found


def _blocks(plan: Plan) -> list[cst.FunctionDef]:
    """Those that the target would not call as they expect."""

    def is_outdated(block: cst.FunctionDef) -> bool:
        is_renamed = cache_parameter(block) == KEYWORD and plan.crosses(history.PLAIN_KEYWORD)
        lacks_slots = "cache_position" in parameters(block) and plan.crosses(history.NO_CACHE_POSITION)
        return is_renamed or lacks_slots or plan.crosses(history.PLURAL_KEYWORD)

    found = filter(is_outdated, plan.module.roles.patches)
    return [it for it in found if not (plan.is_decorated(it, "old_attention") or plan.is_decorated(it, "old_layer"))]


def _mask(plan: Plan) -> None:
    module = plan.module
    for block in _blocks(plan):
        names = parameters(block)
        picks_rows = any(isinstance(module.parents[it], cst.Index) for it in module.uses(block, "cache_position"))
        uses_sdpa = any(module.scopes[it] is block for it in module.attributes("scaled_dot_product_attention"))
        if (
            "position_bias" in names
            or module.uses(block, "ALL_ATTENTION_FUNCTIONS")
            or not module.is_before(history.PLURAL_KEYWORD)
        ):
            form = "given"
        elif "layer_past" in names and _takes_pair(plan, block) and not uses_sdpa and "alibi" not in names:
            form = "padding"
        else:
            form = "square" if picks_rows and re.search(r"\[:, :, cache_position,", module.code) else ""
        plan.conventions[block][plan.rule] = form and f'mask="{form}"'


def _tuple_cache(plan: Plan) -> None:
    for block in _blocks(plan):
        if _takes_pair(plan, block):
            plan.conventions[block][plan.rule] = "pairs=True"


def _cache_position(plan: Plan) -> None:
    for block in _blocks(plan):
        if "cache_position" in parameters(block):
            plan.conventions[block][plan.rule] = ""


def _lost_members(plan: Plan, block: cst.FunctionDef) -> list[str]:
    """What it uses of a stock attention module that neither the target nor `old_module` has."""
    module, roles = plan.module, plan.module.roles
    past, owner = past_of(roles.family or ""), module.owner(block)
    if past is None or (owner and not roles.stock_bases(owner)):
        return []

    def members(facts: Collection[str]) -> set[str]:
        return {key.partition(".")[2] for key in facts if key.startswith(("attention.", "attention>."))}

    lost = members(past.at(module.release)) - members(past.at(plan.options.target))
    lost -= {*migration.RESTORED_MEMBERS, *migration.COPIED_SETTINGS, "bias", "is_decoder", "config"}
    lost -= set(migration.RESTORED_METHODS.get(roles.family or "", ()))
    lost -= {name for it in roles.lineage(owner) for name in roles.methods(it)}
    lost -= {it.attr.value for it in module.attributes(*lost) if module.is_stored(it)} | {"training"}
    return [name for name in sorted(lost) if module.uses(block, f"{parameters(block)[0]}.{name}")]


def _signature(plan: Plan) -> None:
    module = plan.module
    for block in () if _JOINT & plan.options.skipped else _blocks(plan):
        names, past = parameters(block), past_of(module.roles.family or "")
        is_layer = module.roles.is_layer(block)
        arguments = [plan.stamp, *filter(None, plan.conventions[block].values())]
        is_folded = "alibi" in names and module.is_before(history.FALCON_UNFOLDED)
        if "pairs=True" in arguments and (is_folded or module.roles.family in ("bloom", "gpt_bigcode")):
            plan.leave(block, "this family's cache and mask had a layout of their own", BY_HAND)
        elif is_layer and past is None and "layer_past" in names:
            plan.leave(block, "what a layer returns depends on its family, which this file does not name", BY_HAND)
        elif not is_layer and (lost := _lost_members(plan, block)):
            plan.leave(block, f"stock attention no longer has `{lost[0]}`", "copy it from the release that you used")
        if is_layer and past and "bare_layer" not in past.at(plan.options.target):
            arguments.append("keeps_tuple=True")
        plan.decorate(block, "old_layer" if is_layer else "old_attention", *arguments)
        plan.applied |= set() if module.is_ignored(block) else plan.conventions[block].keys()


def _attributes(plan: Plan) -> None:
    module = plan.module

    def is_attention(receiver: cst.BaseExpression) -> bool:
        scope, name = module.scopes[receiver], dotted(receiver)
        if name == "self" and module.owner(scope):
            return any(map(STOCK_BLOCK.fullmatch, module.roles.stock_bases(module.owner(scope))))
        has_projections = name and any(module.uses(scope, f"{name}.{it}") for it in _OF_ATTENTION)
        return last_name(receiver) in ATTENTION_NAMES or bool(
            has_projections and not re.search("config|cfg|args", name)
        )

    if module.may_be_before(migration.NO_PAIRS) and not module.roles.is_whole_model:
        restore(plan, {*migration.COPIED_SETTINGS, *_PRIVATE} - {"attention_dropout"}, is_attention)
    for use in filter(None, map(module.call_of, module.attributes("attention_dropout"))):
        if module.scopes[use] in _blocks(plan) and len(use.args) == 1:
            plan.edit(
                use, lambda new: call("attention_dropout", new.func.value, new.args[0].value), "attention_dropout"
            )
    if plan.crosses(history.VERSION_FIVE):
        restore(
            plan,
            {"is_sliding", "attention_type"},
            lambda it: it not in module.caches.nodes and not index_of(it) and not module.roles.is_whole_model,
        )
    if module.may_be_before(migration.NO_PAIRS):
        leave_dead_patches(plan, ("_attn", "_split_heads", "_merge_heads", "_flash_attention_forward", "_init_rope"))


def _layer_calls(plan: Plan) -> None:
    module = plan.module
    if not module.roles.is_whole_model and not rewrites_keyword_only(plan):
        for node in module.caches.layer_calls:
            if plan.crosses(history.PLURAL_KEYWORD) or KEYWORD in keywords(node):
                plan.wrap(node.func, "old_call")
        for layer in module.attributes("__call__") if plan.crosses(migration.BARE_LAYERS) else ():
            if "checkpoint" in called(module.parents[module.parents[layer]]):
                plan.wrap(layer.value, "old_call")
    for method in module.attributes("register_forward_hook", "register_forward_pre_hook"):
        if (hook := module.call_of(method)) and hook.args and not hook.args[0].star:
            sees_results = method.attr.value == "register_forward_hook" and plan.crosses(migration.BARE_LAYERS)
            if sees_results or ("with_kwargs" in keywords(hook) and plan.crosses(history.NO_CACHE_POSITION)):
                plan.wrap(hook.args[0].value, "old_hook")


def _layer_idx(plan: Plan) -> None:
    module, roles = plan.module, plan.module.roles
    if not plan.crosses(migration.NO_PAIRS):
        return
    for node in module.all(cst.Call):
        bases = roles.stock_bases(module.owner(module.scopes[node])) if called(node) == "__init__" else []
        own = roles.classes.get(dotted(node.func))
        inherits = not any("__init__" in roles.methods(it) for it in roles.lineage(own))
        built = [module.stock_name(node.func), *(roles.stock_bases(own) if inherits else ())]
        is_short = len(node.args) == 1 and any(map(STOCK_BLOCK.fullmatch, built))
        if is_short or any(map(STOCK_BLOCK.fullmatch, bases)):
            plan.wrap(node.func, "old_call")
    for owner in filter(None, map(module.owner, roles.patches)):
        constructor, swapped = roles.methods(owner).get("__init__"), rf"\.\w+ *= *{owner.name.value}\b(?!\(|\.)"
        if constructor and "layer_idx" not in parameters(constructor) and module.has(swapped):
            plan.decorate(constructor, "old_init")


MASK = Rule("attention-mask", "give attention the mask that it expects", _CACHE_WORDS, _mask)
TUPLE_CACHE = Rule(
    "tuple-cache", "give attention its own (key, value), and store the one it returns", _CACHE_WORDS, _tuple_cache
)
CACHE_POSITION = Rule("cache-position", "give attention its cache_position", ("cache_position",), _cache_position)
SIGNATURE = Rule(
    "attention-signature", "let transformers call an old attention or layer forward", _CACHE_WORDS, _signature
)
ATTRIBUTES = Rule(
    "attention-attributes", "restore the attributes that attention has lost", ("self_attn", "Attention"), _attributes
)
LAYER_CALLS = Rule(
    "layer-calls",
    "adapt calls of layers and of attention, and hooks on them",
    (".layers", "register_forward", *_CACHE_WORDS),
    _layer_calls,
)
LAYER_IDX = Rule("layer-idx", "adapt constructors that take no layer_idx", ("Attention", "DecoderLayer"), _layer_idx)
