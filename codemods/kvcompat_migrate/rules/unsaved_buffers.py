"""Since 5.0 `from_pretrained` leaves the buffers that no checkpoint holds uninitialised, with no error."""

import ast

from kvcompat_migrate import releases
from kvcompat_migrate.analysis.project import Definition
from kvcompat_migrate.plan import Plan, Rule
from kvcompat_migrate.syntax import match

_ROTARY_OR_MASK = ("inv_freq", "cos_cached", "sin_cached", "bias", "masked_bias", "norm_factor")


def run(plan: Plan) -> None:
    module = plan.module
    if plan.target < releases.UNINITIALISED_BUFFERS:
        return
    reported: set[ast.AST] = set()
    for owner in module.nodes(ast.ClassDef):
        model, initialiser = Definition(module, owner), match.methods(owner).get("__init__")
        if not initialiser or not any(name.endswith(("Model", "CausalLM")) for name in model.stock_bases()):
            continue
        refill = model.method("_init_weights")
        refilled = match.names_in(refill.node) if refill else set()
        for part in _parts(model):
            buffer = _unsaved_buffer(part)
            if buffer and part.node not in reported and not {buffer, part.node.name} & refilled:
                reported.add(part.node)
                reason = f"from_pretrained no longer initialises the buffer `{buffer}` of {part.node.name}"
                plan.leave(initialiser, reason, "fill it in _init_weights, or use kvcompat.helpers.RotaryTable")


def _parts(model: Definition) -> list[Definition]:
    """The project's classes that a model is built from."""
    found = [model]
    for module, owner in found:
        names = (node for node in ast.walk(owner) if isinstance(node, ast.Name))
        for name in names:
            table = module.resolve(name)
            for value in table.values if isinstance(table, ast.Dict) else [name]:
                part = module.definition(value)
                if part and isinstance(part.node, ast.ClassDef) and part not in found:
                    found.append(part)
    return found


def _unsaved_buffer(part: Definition) -> str:
    nodes = list(ast.walk(part.node))
    if any("original_inv_freq" in (match.last_name(node), match.string(node)) for node in nodes):
        return ""  # transformers refills rotary classes of this shape
    names = (match.string(match.argument(node, 0, "name")) for node in nodes if match.calls(node, "register_buffer"))
    return next((name for name in names if name in _ROTARY_OR_MASK), "")


RULE = Rule(
    "unsaved-buffers",
    "report rotary and mask buffers that from_pretrained would leave empty",
    ("Attention", "Attn", "Rotary"),
    run,
)
