"""Which model families a file is about."""

import re

from kvcompat.history.rewritten import KNOWN_FAMILIES
from kvcompat_migrate.analysis.project import Module

#: Those whose attention can be rewritten.
MODELS = {name: family.attention for name, family in KNOWN_FAMILIES.items() if family.attention}
NEVER_SLIDE = {name for name in MODELS if not KNOWN_FAMILIES[name].may_slide}

_OTHERS = (
    *("baichuan", "bart", "bert", "bloom", "chatglm", "codegen", "cohere", "deepseek", "gemma2", "gpt_bigcode"),
    *("gpt_neo", "gptj", "internlm", "internlm2", "mpt", "olmo", "phi", "qwen", "qwen3", "stablelm", "starcoder2"),
    *("t5", "whisper", "yi"),
)
_BY_SPELLING = {name.replace("_", ""): name for name in (*KNOWN_FAMILIES, *_OTHERS)} | {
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
