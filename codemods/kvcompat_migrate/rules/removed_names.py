"""Names that can no longer be imported. An unused import is deleted; a use is reported."""

import ast
import re

from kvcompat_migrate.analysis import tables
from kvcompat_migrate.plan import Plan, Rule
from kvcompat_migrate.releases import OLDEST_TARGET, Release
from kvcompat_migrate.syntax import match
from kvcompat_migrate.syntax.tree import bound_name

_ONE_CLASS = "one attention class now serves every backend; patch that"
_SINKS = 'pass custom_generate="transformers-community/sink_cache" to generate, or keep the first and last tokens with '
_COPY = "copy it from the release that you used"

# A pattern for the name, the first supported release that lacks it, and what to do.
_REMOVED: tuple[tuple[str, Release, str], ...] = (
    ("SinkCache", OLDEST_TARGET, _SINKS + "kvcompat.helpers.write_layer"),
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
        (5, 0),
        "use StaticCache, DynamicCache or QuantizedCache",
    ),
    (r"LogitsWarper", OLDEST_TARGET, "derive from LogitsProcessor"),
    (r"top_k_top_p_filtering", OLDEST_TARGET, "use TopKLogitsWarper and TopPLogitsWarper"),
    (r"(GreedySearch|Sample|BeamSearch|BeamSample)(DecoderOnly|EncoderDecoder)?Output", (5, 0), "use GenerateOutput"),
    (r"(Constrained)?Beam(Search)?Scorer|\w*Constraint|HammingDiversityLogitsProcessor", (4, 57), _COPY),
    (r"ForceTokensLogitsProcessor|LLAMA_(INPUTS|START)_DOCSTRING|_CONFIG_FOR_DOC", OLDEST_TARGET, _COPY),
    (r"_make_causal_mask|_expand_mask|_crop_past_key_values", OLDEST_TARGET, "use its counterpart in kvcompat.helpers"),
    (r"is_torch_fx_available|is_torch_sdpa_available", (5, 0), "it is always true now"),
    (r"is_flash_attn_available", OLDEST_TARGET, "use is_flash_attn_2_available"),
    (r"LossKwargs|KwargsForCausalLM", OLDEST_TARGET, "use TransformersKwargs"),
)
_ANY = re.compile("|".join(f"({pattern})".replace("(", "(?:").replace("(?:", "(", 1) for pattern, _, _ in _REMOVED))
_REWRITTEN_ELSEWHERE = ("_make_causal_mask", "_expand_mask", "_crop_past_key_values")


def _advice(plan: Plan, origin: str) -> str:
    found = _ANY.fullmatch(origin.rpartition(".")[2]) if origin.startswith("transformers.") else None
    if not found or not found.lastindex:
        return ""
    _, since, advice = _REMOVED[found.lastindex - 1]
    return advice if plan.target >= since else ""


def run(plan: Plan) -> None:
    module = plan.module
    if not _ANY.search(module.text) and "import *" not in module.text:
        return
    optional = {
        bound_name(alias) for item in module.nodes(ast.ImportFrom) if _is_optional(plan, item) for alias in item.names
    }
    for node in (*module.nodes(ast.Name), *module.nodes(ast.Attribute)):
        origin = (
            module.origin(node) if match.last_name(node) in module.imports or isinstance(node, ast.Attribute) else ""
        )
        advice, name = _advice(plan, origin), origin.rpartition(".")[2]
        is_rewritten = module.call_of(node) and (name in _REWRITTEN_ELSEWHERE or tables.is_stock_class(module, node))
        if advice and not is_rewritten and match.dotted(node) not in optional and not _is_optional(plan, node):
            plan.leave(node, f"`{name}` is gone from transformers", advice)
    for statement in module.nodes(ast.ImportFrom):
        if (
            (statement.module or "").startswith("transformers")
            and not statement.level
            and not _is_optional(plan, statement)
        ):
            _import(plan, statement)


def _import(plan: Plan, statement: ast.ImportFrom) -> None:
    module = plan.module
    if statement.names[0].name == "*" and ".modeling_" in (statement.module or ""):
        plan.leave(
            statement, "`import *` now gives only the public classes of a model", "import each name that you use"
        )
    used = {name.id for name in module.nodes(ast.Name)}
    for alias in statement.names:
        advice, name = _advice(plan, f"{statement.module}.{alias.name}"), bound_name(alias)
        if not advice or name in used:
            continue
        if module.path.name == "__init__.py" or name in map(match.string, module.nodes(ast.Constant)):
            plan.leave(statement, f"`{alias.name}` is gone from transformers", advice)
        else:
            plan.drop_import(statement, name)


def _is_optional(plan: Plan, node: ast.AST) -> bool:
    """Whether the code is prepared for the name to be missing."""
    for item in plan.module.ancestors(node):
        if isinstance(item, ast.Try) or (
            isinstance(item, ast.If) and {"hasattr", "__version__"} & match.names_in(item.test)
        ):
            return isinstance(node, ast.ImportFrom | ast.Attribute)
    return False


RULE = Rule("removed-names", "delete unused imports of SinkCache and the like, and report uses", ("transformers",), run)
