"""Since 5.0 `from_pretrained` leaves the buffers that no checkpoint holds uninitialised, with no error."""

import ast
from functools import partial

from kvcompat import history
from kvcompat_migrate.analysis.project import Definition
from kvcompat_migrate.plan import Plan, Rule
from kvcompat_migrate.syntax import match

_ROTARY_OR_MASK = ("inv_freq", "cos_cached", "sin_cached", "bias", "masked_bias", "norm_factor")


def run(plan: Plan) -> None:
    module = plan.module
    if plan.target < history.LOADS_ON_META_DEVICE:
        return
    reported: set[ast.AST] = set()
    for owner in module.nodes(ast.ClassDef):
        model, initialiser = Definition(module, owner), match.methods(owner).get("__init__")
        if not initialiser or not model.derives_from("Model", "CausalLM"):
            continue
        refill = model.method("_init_weights")
        for part in _parts(model):
            buffer = _unsaved_buffer(part)
            if (
                buffer
                and part.node not in reported
                and not (refill and {buffer, part.node.name} & match.names_in(refill.node))
            ):
                reported.add(part.node)
                reason = f"from_pretrained no longer initialises the buffer `{buffer}` of {part.node.name}"
                plan.leave(initialiser, reason, "fill it in _init_weights, or use kvcompat.helpers.RotaryTable")


def _parts(model: Definition) -> list[Definition]:
    """The project's classes that a model is built from."""
    found = [model]
    for part in found:
        found.extend(
            item for item in part.module.memo((_parts, part.node), partial(_built_by, part)) if item not in found
        )
    return found


def _built_by(part: Definition) -> list[Definition]:
    module, owner = part
    found: list[Definition | None] = []
    for call in module.within(owner, ast.Call) if isinstance(owner, ast.ClassDef) else ():
        table = module.resolve(call.func.value) if isinstance(call.func, ast.Subscript) else None
        if table or isinstance(call.func, ast.Name):
            found += map(module.definition, table.values if isinstance(table, ast.Dict) else [call.func])
    return [item for item in dict.fromkeys([*found, *part.lineage()]) if item and isinstance(item.node, ast.ClassDef)]


def _unsaved_buffer(part: Definition) -> str:
    module, owner = part
    # transformers refills the rotary classes that keep an original_inv_freq.
    if (
        not isinstance(owner, ast.ClassDef)
        or "register_buffer" not in module.text
        or "original_inv_freq" in module.text
    ):
        return ""
    buffers = (call for call in module.within(owner, ast.Call) if match.calls(call, "register_buffer"))
    names = (match.string(match.argument(call, 0, "name")) for call in buffers)
    return next((name for name in names if name in _ROTARY_OR_MASK), "")


RULE = Rule(
    "unsaved-buffers",
    "report rotary and mask buffers that from_pretrained would leave empty",
    ("Attention", "Attn", "Rotary", "register_buffer"),
    run,
)
