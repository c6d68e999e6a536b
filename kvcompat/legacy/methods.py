"""Members of `PreTrainedModel` that old modeling files call or override, and how their classes are registered."""

import inspect
import sys
from contextlib import nullcontext
from typing import Any

import torch
from transformers import PretrainedConfig, PreTrainedModel, modeling_utils
from transformers.models.auto.auto_factory import _LazyAutoMapping
from transformers.models.auto.configuration_auto import _LazyConfigMapping

from kvcompat import history
from kvcompat.dating.origin import is_users_class
from kvcompat.history.defaults import defaults_of
from kvcompat.history.releases import before
from kvcompat.legacy.attributes import revive
from kvcompat.ops.extended_masks import (
    create_extended_attention_mask_for_decoder,
    get_extended_attention_mask,
    get_head_mask,
    invert_attention_mask,
)
from kvcompat.patching import journal


def install() -> None:
    for method in (get_head_mask, invert_attention_mask):
        revive(PreTrainedModel, method.__name__, method)
    decoder_mask = staticmethod(create_extended_attention_mask_for_decoder)
    revive(PreTrainedModel, "create_extended_attention_mask_for_decoder", decoder_mask)
    revive(PreTrainedModel, "get_extended_attention_mask", get_extended_attention_mask)
    if "device" not in inspect.signature(PreTrainedModel.get_extended_attention_mask).parameters:
        journal.wrap(PreTrainedModel, "get_extended_attention_mask", _taking_device)
    revive(PretrainedConfig, "_get_non_default_generation_parameters", generation_settings_in)
    home = sys.modules.get("transformers.initialization", modeling_utils)
    if "_enable" not in inspect.signature(home.no_init_weights).parameters:
        journal.wrap(home, "no_init_weights", _taking_flag)
    for mapping in (_LazyConfigMapping, _LazyAutoMapping):
        journal.wrap(mapping, "register", _overriding_stock)


def generation_settings_in(config: Any) -> dict[str, Any]:
    """Those in a model's config that are not the default."""
    usual = defaults_of("config", before(history.VERSION_FIVE))
    return {name: vars(config)[name] for name, it in usual.items() if vars(config).get(name) not in (None, it)}


def _taking_flag(original: Any) -> Any:
    return lambda _enable=True: original() if _enable else nullcontext()


def _taking_device(original: Any) -> Any:
    def extend(model: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        has_device = "device" in kwargs or (len(args) > 2 and not isinstance(args[2], torch.dtype))
        return (get_extended_attention_mask if has_device else original)(model, *args, **kwargs)

    return extend


def _overriding_stock(original: Any) -> Any:
    """Old code registers model types, such as "llava", that transformers has since taken for its own."""

    def register(mapping: Any, key: Any, value: Any, exist_ok: bool = False) -> None:
        config_class = value if isinstance(key, str) else key
        original(mapping, key, value, exist_ok=exist_ok or is_users_class(config_class))

    return register
