"""The stock attention modules lost their sizes, their helper methods and GPT-NeoX's buffers."""

import ast

from kvcompat.history.rewritten import GPT_NEOX, LLAMA, OPT
from kvcompat_migrate.analysis import attention, families, slots
from kvcompat_migrate.analysis.attention import AttentionConvention, Forward
from kvcompat_migrate.plan import Plan, Rule
from kvcompat_migrate.syntax import match
from kvcompat_migrate.syntax.editor import atom

_NEOX_HELPERS = {"_merge_heads": "merge_heads", "_split_heads": "split_heads"}
_NO_LONGER_CALLED = ("_attn", "_init_rope", "_shape", "_flash_attention_forward", "_merge_heads", "_split_heads")


def run(plan: Plan) -> None:
    legacy = attention.legacy_forwards(plan.module)
    for forward in legacy:
        if forward.is_stock:
            for node in forward.attributes():
                if match.is_read(node) and node.attr not in forward.own_attributes:
                    _stock_attribute(plan, forward, node)
            _check_helpers(plan, forward)
        if forward.family is GPT_NEOX:
            _unsave_buffers(plan, forward)
    _overrides(plan)
    _reads_from_outside(plan)


def _stock_attribute(plan: Plan, forward: Forward, node: ast.Attribute) -> None:
    family, this, call = forward.family, forward.this, plan.module.call_of(node)
    assert family
    if node.attr in family.in_config:
        plan.replace(node, f"{this}.config.{family.in_config[node.attr]}")
    elif node.attr == "rope_theta":
        plan.replace(node, f"{plan.name('get_rope_theta')}({this}.config)")
    elif node.attr == "is_decoder" and family is OPT:
        test = plan.module.parent(node)
        is_simple = (
            isinstance(test, ast.If) and not test.orelse and len(test.body) == 1 and match.assignment(test.body[0])
        )
        if isinstance(test, ast.If) and is_simple and plan.source.code(test).startswith("if"):
            plan.keep_only(test, test.body[0])
        else:
            plan.replace(node, "True")
    elif node.attr == "_shape" and call and len(call.args) == 3 and not match.has_unpacking(call):
        tensor, length, batch = call.args
        sizes = f", {this}.config.num_attention_heads, {this}.head_dim)"
        plan.replace(call, *atom(tensor), ".view(", batch, ", ", length, sizes, ".transpose(1, 2).contiguous()")
    elif family is GPT_NEOX and call and node.attr in _NEOX_HELPERS:
        plan.replace(node, plan.name(_NEOX_HELPERS[node.attr]))
    elif family is GPT_NEOX and call and node.attr == "_attn" and call.args:
        plan.replace(node, plan.name("neox_attention"))
        plan.replace(call.args[0], f"{this}, ", call.args[0])
    elif node.attr in (*family.gone, "_shape", "_attn", *_NEOX_HELPERS) or (call and node.attr == "attention_dropout"):
        plan.leave(node, f"the stock attention no longer has `{node.attr}`", "define it yourself")


def _check_helpers(plan: Plan, forward: Forward) -> None:
    """A function that is handed the module may read what the module has lost."""
    assert forward.family
    lost = {*forward.family.in_config, *forward.family.gone, "rotary_emb", "rope_theta"} - forward.own_attributes
    for read in forward.scope.reads(forward.this):
        call = plan.module.receiver(read)
        found = plan.module.definition(call.func) if call else None
        if call and found and isinstance(found.node, match.Function):
            for use in found.module.scopes[found.node].reads(match.parameter_for(found.node, call, read)):
                if (member := match.last_name(found.module.parent(use))) in lost:
                    reason = f"{found.node.name} reads `{member}`, which the stock attention no longer has"
                    plan.leave(call, reason, "read it from the module's config there")


def _unsave_buffers(plan: Plan, forward: Forward) -> None:
    """The stock module no longer saves these, so a strict load of its weights would miss them."""
    for node in forward.attributes():
        call = (
            plan.module.call_of(node)
            if node.attr == "register_buffer" and forward.convention is AttentionConvention.TUPLE
            else None
        )
        is_mask = call is not None and match.string(match.argument(call, 0, "name")) in ("bias", "masked_bias")
        if call and is_mask and not match.argument(call, 2, "persistent"):
            plan.change_arguments(call, append=("persistent=False",))


def _overrides(plan: Plan) -> None:
    """An override that only the stock code used to call would be bypassed with no error."""
    module, advice = plan.module, "call it from your own forward or __init__"
    for owner in module.nodes(ast.ClassDef):
        if any(module.stock_name(base).endswith(("Attention", "Attention2")) for base in owner.bases):
            for name, method in match.methods(owner).items():
                if name in _NO_LONGER_CALLED and not any(match.calls(node, name) for node in ast.walk(owner)):
                    plan.leave(method, f"the stock attention no longer calls `{name}`", advice)
    for node in module.nodes(ast.Attribute):
        is_planted = node.attr in (*_NO_LONGER_CALLED, "rotary_emb") and not match.is_read(node)
        if (
            is_planted
            and _is_attention(plan, node.value)
            and not any(match.calls(c, node.attr) for c in module.nodes(ast.Call))
        ):
            plan.leave(node, f"the stock attention no longer calls `{node.attr}`", advice)


def _reads_from_outside(plan: Plan) -> None:
    module = plan.module
    for node in module.nodes(ast.Attribute):
        if node.attr not in (*LLAMA.in_config, "rotary_emb", "rope_theta") or not match.is_read(node):
            continue
        if not _is_attention(plan, node.value) or any(
            "hasattr" in match.names_in(t.test) for t in module.tests_above(node)
        ):
            continue
        if not _is_surely_stock(plan, node.value) and module.project.mentions(module, rf"\.{node.attr} *=[^=]"):
            continue  # the project's own attention has it
        if node.attr == "rotary_emb":
            plan.leave(
                node,
                "attention no longer has `rotary_emb`",
                "use position_embeddings, or kvcompat.helpers.rotary_table",
            )
        elif node.attr == "rope_theta":
            plan.replace(node, plan.name("get_rope_theta"), "(", node.value, ".config)")
        elif families.models_imported(module) <= families.MODELS.keys():
            plan.replace(node, node.value, f".config.{LLAMA.in_config[node.attr]}")


def _is_attention(plan: Plan, node: ast.expr) -> bool:
    return match.last_name(plan.module.resolve(node)) == "self_attn" or _is_surely_stock(plan, node)


def _is_surely_stock(plan: Plan, node: ast.expr) -> bool:
    """The stock class itself, a module that was tested for it, or one that the project's attention is made from."""
    module = plan.module
    tests = (test.test for test in module.tests_above(node))
    checks = [test.args for test in tests if match.asks(test, "isinstance")]
    if any(
        module.stock_name(item).endswith("Attention")
        for item in (node, *(c[1] for c in checks if match.same(c[0], node)))
    ):
        return True
    if isinstance(swap := module.statement(node), ast.Assign) and match.same(swap.targets[0], node):
        return match.last_name(node) == "self_attn"
    forward, scope = attention.forward_around(module, node), module.scope(node)
    if match.dotted(node) == "self" and not forward and (owner := module.owner(node)):
        member = match.last_name(module.parent(node))
        sets_it = any(item.attr == member and not match.is_read(item) for item in module.within(owner, ast.Attribute))
        bases = set(map(module.stock_name, owner.bases)) - {"OPTAttention"}
        return not sets_it and any(name.endswith("Attention") for name in bases & slots.STOCK_CLASSES)
    is_given = forward is not None and match.dotted(node) in scope.parameters and match.dotted(node) != forward.this
    lent = (item for item in scope.nodes(ast.Attribute) if item.attr in attention.PROJECTIONS)
    return (
        is_given and forward in attention.legacy_forwards(module) and any(match.same(item.value, node) for item in lent)
    )


RULE = Rule(
    "attention-attributes",
    "replace the attributes and methods that the stock attention lost",
    (*attention.TRIGGERS, "self_attn", "Attention"),
    run,
    joint=True,
)
