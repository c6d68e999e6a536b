"""Read an old model's checkpoint as it was written, and take the old keywords of `from_pretrained`."""

import re
from collections.abc import Iterator
from typing import Any

import transformers
from transformers import modeling_utils

from kvcompat import history
from kvcompat.dating.origin import is_users_class, users_classes
from kvcompat.dating.register import date_of_class
from kvcompat.host import capabilities
from kvcompat.loading.authorship import parts_of
from kvcompat.patching import journal


def install() -> None:
    if capabilities.converts_checkpoints:
        from transformers import conversion_mapping

        for module in (conversion_mapping, modeling_utils):
            journal.wrap(module, "get_model_conversion_mapping", _fitting_users_layout)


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


def _fitting_users_layout(original: Any) -> Any:
    """The stock conversions, such as fusing experts, for those of the user's classes that are laid out to need them.

    Some releases convert for every class of a `model_type`, and later ones for none of the user's.
    """

    def get_model_conversion_mapping(model: Any, *args: Any, **kwargs: Any) -> list[Any]:
        from transformers.conversion_mapping import get_checkpoint_conversion_mapping

        conversions, parts = original(model, *args, **kwargs), parts_of(model)
        stock = {part.config.model_type for part in parts if not is_users_class(type(part))}
        kinds = {part.config.model_type for part in parts if _may_expect_conversion(type(part))} - stock
        steps = [step for kind in kinds for step in get_checkpoint_conversion_mapping(kind) or ()]
        if not steps:
            return conversions
        keys, targets = "\n".join(model.state_dict()), [step.target_patterns for step in steps]
        needed = [
            step
            for step in steps
            if all(_found_in(keys, step.target_patterns)) and not any(_found_in(keys, step.source_patterns))
        ]
        return [*needed, *(step for step in conversions if step.target_patterns not in targets)]

    return get_model_conversion_mapping


def _found_in(keys: str, patterns: list[str]) -> Iterator[bool]:
    """Whether each is found among a model's keys. In a pattern, `*.` stands for an index."""
    for pattern in patterns:
        spelled = re.sub(r"(?<!\\)\.(?![*+])", r"\\.", pattern.replace(".*.", r".\d+."))
        yield re.search(re.sub(r"\\\d", ".*", spelled), keys, re.MULTILINE) is not None


def _may_expect_conversion(cls: type) -> bool:
    return is_users_class(cls) and any(
        date_of_class(base).may_be_before(history.CONVERTS_OWN_CHECKPOINTS.end) for base in users_classes(cls)
    )
