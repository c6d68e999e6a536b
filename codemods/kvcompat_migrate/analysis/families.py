"""The model families whose attention can be rewritten, and what their stock modules have lost."""

import re
from dataclasses import dataclass, field

from kvcompat_migrate.analysis.project import Module


@dataclass(frozen=True)
class Family:
    #: The parameters, besides the cache, that every supported release passes to attention.
    passed: frozenset[str]
    #: Attributes that left the attention module, and their names in its config.
    in_config: dict[str, str] = field(default_factory=dict)
    #: Attributes that left it with no counterpart.
    gone: frozenset[str] = frozenset()
    #: Set where the family never renamed it.
    cache_keyword: str = ""


_ALWAYS = frozenset({"hidden_states", "attention_mask", "position_ids"})

LLAMA = Family(
    _ALWAYS | {"position_embeddings"},
    in_config={
        "num_heads": "num_attention_heads",
        **{name: name for name in ("hidden_size", "num_key_value_heads", "max_position_embeddings", "pretraining_tp")},
    },
    gone=frozenset({"_init_rope", "_flash_attention_forward", "_flash_attn_uses_top_left_mask", "_upad_input"}),
)
GPT_NEOX = Family(
    _ALWAYS | {"position_embeddings"},
    in_config={name: name for name in ("num_attention_heads", "hidden_size")},
    gone=frozenset({"_init_rope", "_init_bias", "_attn_projections_and_rope", "bias", "masked_bias", "norm_factor"}),
    cache_keyword="layer_past",
)
OPT = Family(_ALWAYS, gone=frozenset({"_flash_attention_forward", "_flash_attn_uses_top_left_mask"}))

MODELS = {
    "llama": LLAMA,
    "mistral": LLAMA,
    "mixtral": LLAMA,
    "qwen2": LLAMA,
    "gemma": LLAMA,
    "gpt_neox": GPT_NEOX,
    "opt": OPT,
}
NEVER_SLIDE = {"llama", "gpt_neox", "opt"}

_OTHERS = (
    *("baichuan", "bart", "bert", "bloom", "chatglm", "codegen", "cohere", "deepseek", "falcon", "gemma2"),
    *("gpt2", "gpt_bigcode", "gpt_neo", "gptj", "internlm", "internlm2", "mpt", "olmo", "phi", "phi3", "qwen", "qwen3"),
    *("stablelm", "starcoder2", "t5", "whisper", "yi"),
)
_BY_SPELLING = {name.replace("_", ""): name for name in (*MODELS, *_OTHERS)} | {
    "neox": "gpt_neox",
    "pythia": "gpt_neox",
}
_WORD = re.compile(r"GPT_?Neo[Xx]?|gpt_neox?|GPTJ|OPT|[A-Z]?[a-z]+(?:LM|GLM)?\d?|[A-Z]+\d?(?![a-z])")
_STOCK_MODULE = re.compile(r"transformers\.models\.(?!auto\b)(\w+)")


def models_named(name: str) -> set[str]:
    """The models that an identifier mentions, such as `H2OLlamaAttention` or `gpt_neox_forward`."""
    words = [word.lower().replace("_", "") for word in _WORD.findall(name)]
    return {_BY_SPELLING[spelling] for word in words if (spelling := _spelling(word))}


def _spelling(word: str) -> str:
    return next((spelling for spelling in (word, word.rstrip("0123456789")) if spelling in _BY_SPELLING), "")


def models_imported(module: Module) -> set[str]:
    """The models whose code the file takes from transformers."""

    def find() -> set[str]:
        origins = [origin for origin in module.imports.values() if origin.partition(".")[0] == "transformers"]
        by_path = {*_STOCK_MODULE.findall(" ".join(origins)), *(_STOCK_MODULE.findall(module.text) if origins else ())}
        top_level = (origin for origin in origins if origin.count(".") == 1 and "Tokenizer" not in origin)
        return by_path | {model for origin in top_level for model in models_named(origin)}

    return module.memo(models_imported, find)


def may_slide(module: Module) -> bool:
    """Whether the file may meet a model whose cache, since 4.56, drops what falls out of a sliding window."""
    models = models_imported(module) | models_named(module.path.stem)
    return not models or not models <= NEVER_SLIDE
