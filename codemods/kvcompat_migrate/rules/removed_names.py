"""Names that can no longer be imported. An unused import is deleted; a use is reported."""

import ast
import re
from collections.abc import Iterator
from functools import cache

from kvcompat.history import GPTJ_NO_EMBED_POSITIONS, NO_BEAM_SCORERS, OLDEST_TARGET, VERSION_FIVE
from kvcompat.history.releases import Release
from kvcompat_migrate.analysis import tables
from kvcompat_migrate.plan import Plan, Rule
from kvcompat_migrate.syntax import match
from kvcompat_migrate.syntax.tree import bound_name

_ONE_CLASS = "one attention class now serves every backend; patch that"
_COPY = "copy it from the release that you used"

# A pattern for the name, the first supported release that lacks it, and what to do.
_REMOVED: tuple[tuple[str, Release, str], ...] = (
    ("SinkCache", OLDEST_TARGET, "use kvcompat.SinkCache"),
    (r"(Llama|Mistral|Mixtral|Qwen2|Gemma2?|Phi3?|GPTNeoX)(FlashAttention2|SdpaAttention)", OLDEST_TARGET, _ONE_CLASS),
    (
        r"OptFlashAttention2|OPTSdpaAttention|(LLAMA|MISTRAL|MIXTRAL|QWEN2|GPT_NEOX|OPT)_ATTENTION_CLASSES",
        OLDEST_TARGET,
        _ONE_CLASS,
    ),
    (
        r"\w+(Linear|DynamicNTK)ScalingRotaryEmbedding|RotaryEmbedding",
        OLDEST_TARGET,
        "use kvcompat.helpers.RotaryTable",
    ),
    (r"(Quantized|Static)?CacheConfig", OLDEST_TARGET, "pass the settings to the cache itself"),
    (
        r"HybridCache|OffloadedCache|(Quanto|HQQ)QuantizedCache",
        VERSION_FIVE,
        "use StaticCache, DynamicCache or QuantizedCache",
    ),
    (r"LogitsWarper", OLDEST_TARGET, "derive from LogitsProcessor"),
    (r"top_k_top_p_filtering", OLDEST_TARGET, "use TopKLogitsWarper and TopPLogitsWarper"),
    (
        r"(GreedySearch|Sample|BeamSearch|BeamSample)(DecoderOnly|EncoderDecoder)?Output",
        VERSION_FIVE,
        "use GenerateOutput",
    ),
    (r"(Constrained)?Beam(Search)?Scorer|\w*Constraint|HammingDiversityLogitsProcessor", NO_BEAM_SCORERS, _COPY),
    (r"ForceTokensLogitsProcessor|LLAMA_(INPUTS|START)_DOCSTRING|_CONFIG_FOR_DOC", OLDEST_TARGET, _COPY),
    (r"_get_unpad_data|attention_mask_func|Phi3\w+ScaledRotaryEmbedding", OLDEST_TARGET, _COPY),
    (r"MixtralBlockSparseTop2MLP|load_tf_weights_in_\w+", VERSION_FIVE, _COPY),
    (r"get_embed_positions", GPTJ_NO_EMBED_POSITIONS, _COPY),
    (r"_make_causal_mask|_expand_mask|_crop_past_key_values", OLDEST_TARGET, "use its counterpart in kvcompat.helpers"),
    (r"is_torch_fx_available|is_torch_sdpa_available", VERSION_FIVE, "it is always true now"),
    (r"is_flash_attn_available", OLDEST_TARGET, "use is_flash_attn_2_available"),
    (r"AdamW", OLDEST_TARGET, "use torch.optim.AdamW, whose defaults differ"),
    (r"AutoModelWithLMHead", VERSION_FIVE, "use AutoModelForCausalLM"),
    (
        r"(TransfoXL|OpenLlama|GPTSanJapanese|XLMProphetNet|Jukebox)\w+",
        VERSION_FIVE,
        "its model was dropped; remove it",
    ),
    (r"LossKwargs|KwargsForCausalLM", OLDEST_TARGET, "use TransformersKwargs"),
)
_REMOVED_MODULES: dict[str, tuple[Release, str]] = {
    "transformers.generation.beam_search": (VERSION_FIVE, _COPY),
    "transformers.generation.beam_constraints": (VERSION_FIVE, _COPY),
    "transformers.deepspeed": (OLDEST_TARGET, "import it from transformers.integrations.deepspeed"),
}
_REWRITTEN_ELSEWHERE = ("_make_causal_mask", "_expand_mask", "_crop_past_key_values")


@cache
def _advice(origin: str, target: Release) -> str:
    for path, (since, advice) in _REMOVED_MODULES.items():
        if target >= since and f"{origin}.".startswith(f"{path}."):
            return advice
    # The flash attention module has a function of its own under one of these names.
    is_stock = origin.startswith("transformers.") and ".modeling_flash_attention_utils." not in origin
    name = origin.rpartition(".")[2] if is_stock else ""
    return next((advice for pattern, since, advice in _REMOVED if target >= since and re.fullmatch(pattern, name)), "")


def run(plan: Plan) -> None:
    module = plan.module
    roots = {name for name, origin in module.imports.items() if origin.partition(".")[0] == "transformers"}
    for node in (item for name in module.nodes(ast.Name) if name.id in roots for item in _chain(plan, name)):
        origin = module.origin(node)
        advice, name = _advice(origin, plan.target), origin.rpartition(".")[2]
        if not advice or name == "SinkCache":  # which has a rule of its own
            continue
        is_rewritten = module.call_of(node) and (name in _REWRITTEN_ELSEWHERE or tables.is_stock_class(module, node))
        if not is_rewritten and not module.is_optional(node):
            plan.leave(node, f"`{name}` is gone from transformers", advice)
    for plain in module.nodes(ast.Import):
        for alias in plain.names:
            if (advice := _advice(alias.name, plan.target)) and not module.is_optional(plain):
                plan.leave(plain, f"`{alias.name}` is gone", advice)
    for statement in module.nodes(ast.ImportFrom):
        if (
            (statement.module or "").startswith("transformers")
            and not statement.level
            and not module.is_optional(statement)
        ):
            _import(plan, statement)


def _chain(plan: Plan, node: ast.expr) -> Iterator[ast.expr]:
    """`a`, `a.b`, `a.b.c`."""
    yield node
    if isinstance(parent := plan.module.parent(node), ast.Attribute):
        yield from _chain(plan, parent)


def _import(plan: Plan, statement: ast.ImportFrom) -> None:
    module = plan.module
    if statement.names[0].name == "*" and ".modeling_" in (statement.module or ""):
        plan.leave(
            statement, "`import *` now gives only the public classes of a model", "import each name that you use"
        )
    for alias in statement.names:
        advice, name = _advice(f"{statement.module}.{alias.name}", plan.target), bound_name(alias)
        if not advice or any(item.id == name for item in module.nodes(ast.Name)):
            continue
        if module.path.name == "__init__.py" or name in map(match.string, module.nodes(ast.Constant)):
            plan.leave(statement, f"`{alias.name}` is gone from transformers", advice)
        else:
            plan.drop_import(statement, name)


RULE = Rule("removed-names", "delete unused imports of removed names, and report uses", ("transformers",), run)
