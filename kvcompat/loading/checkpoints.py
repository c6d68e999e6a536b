"""Read an old model's checkpoint as it was written, and take the old keywords of `from_pretrained`."""

from typing import Any

import transformers
from transformers import modeling_utils

from kvcompat.dating.origin import is_users_class
from kvcompat.host import capabilities
from kvcompat.loading.authorship import may_be_old, parts_of
from kvcompat.patching import journal


def install() -> None:
    if capabilities.converts_own_checkpoints:
        from transformers import conversion_mapping

        for module in (conversion_mapping, modeling_utils):
            journal.wrap(module, "get_model_conversion_mapping", _sparing_users_layout)


def translate_keywords(kwargs: dict[str, Any]) -> None:
    """5.x would hand these to the model's constructor."""
    kwargs.pop("resume_download", None)
    if (token := kwargs.pop("use_auth_token", None)) is not None:
        kwargs["token"] = token
    if kwargs.pop("use_flash_attention_2", False):
        kwargs["attn_implementation"] = "flash_attention_2"
    names = [name for name in kwargs if name.startswith(("load_in_", "bnb_4bit_", "llm_int8_"))]
    settings = {name: kwargs.pop(name) for name in names}
    if (settings.get("load_in_4bit") or settings.get("load_in_8bit")) and not kwargs.get("quantization_config"):
        kwargs["quantization_config"] = transformers.BitsAndBytesConfig(**settings)


def _sparing_users_layout(original: Any) -> Any:
    """A vendored Mixtral would have its experts fused for the stock class, and then find none of them."""

    def get_model_conversion_mapping(model: Any, *args: Any, **kwargs: Any) -> list[Any]:
        from transformers.conversion_mapping import get_checkpoint_conversion_mapping

        conversions = original(model, *args, **kwargs)
        parts = parts_of(model)
        stock = {part.config.model_type for part in parts if not is_users_class(type(part))}
        kinds = {part.config.model_type for part in parts if may_be_old(type(part))} - stock
        unwanted = [step.target_patterns for kind in kinds for step in get_checkpoint_conversion_mapping(kind) or ()]
        return [step for step in conversions if step.target_patterns not in unwanted]

    return get_model_conversion_mapping
