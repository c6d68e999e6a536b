"""Changed defaults of `generate` and `pipeline`. Most depended on the checkpoint, and so are left to a person."""

import libcst as cst

from kvcompat.history.defaults import default
from kvcompat_migrate.plan import Plan
from kvcompat_migrate.tree import called, keywords, positional, string

WORDS = ".generate(", "pipeline("
_LENGTH = r"\b(?:max_new_tokens|max_length|generation_config)\b"
_WRITING_TASKS = "text-generation", "text2text-generation", "summarization"


def _has_changed(plan: Plan, name: str) -> bool:
    return default(name, plan.module.release) != default(name, plan.options.target)


def run(plan: Plan) -> None:
    for node in plan.module.all(cst.Call):
        if called(node) == "generate" and isinstance(node.func, cst.Attribute) and plan.module.has("from_pretrained"):
            _generate(plan, node)
        elif called(node) == "pipeline" and plan.module.origin(node.func).startswith("transformers."):
            _pipeline(plan, node)


def _generate(plan: Plan, node: cst.Call) -> None:
    names = keywords(node)
    beams, penalty = names.get("num_beams"), names.get("length_penalty")
    is_open = any(it.star for it in node.args[len(positional(node)) or 1 :])  # a first `**` is a tokenizer's result
    has_beams = isinstance(beams, cst.Integer) and beams.evaluated_value > 1
    is_plain_sum = isinstance(penalty, cst.Integer | cst.Float) and not penalty.evaluated_value
    if has_beams and not is_plain_sum and _has_changed(plan, "beams.length_counts_prompt"):
        plan.leave(node, "a beam's length no longer counts the prompt, so other beams can win", "check the results")
    elif _has_changed(plan, "generate.default_length_is_new") and not (is_open or plan.module.has(_LENGTH)):
        plan.leave(node, "the default length was 20 tokens in all, and is now 20 new ones", "name max_length")


def _pipeline(plan: Plan, node: cst.Call) -> None:
    names, given = keywords(node), positional(node)
    is_open = any(it.star for it in node.args) or names.keys() & {"dtype", "torch_dtype", "model_kwargs"}
    if not is_open and _has_changed(plan, "pipeline.dtype") and string(given[1] if given[1:] else names.get("model")):
        plan.add_argument(node, 'dtype="float32"')
    writes = string(given[0] if given else names.get("task")) in _WRITING_TASKS
    is_settled = plan.module.has(_LENGTH) and plan.module.has(r"\bdo_sample\b")
    if writes and not is_settled and _has_changed(plan, "pipeline.has_own_settings"):
        plan.leave(node, "a pipeline now has generation settings of its own", "name do_sample and max_new_tokens")
