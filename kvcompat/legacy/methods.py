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


def get_head_mask(model: Any, head_mask: Any, num_hidden_layers: int, is_attention_chunked: bool = False) -> Any:
    """For each layer, None or a factor that broadcasts over its attention weights."""
    if head_mask is None:
        return [None] * num_hidden_layers
    if head_mask.dim() < 3:
        layers = head_mask.expand(num_hidden_layers, -1) if head_mask.dim() == 1 else head_mask
        head_mask = layers[:, None, :, None, None]
    return (head_mask[..., None] if is_attention_chunked else head_mask).to(model.dtype)


def _additive(mask: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if mask.dim() not in (2, 3, 4):
        raise ValueError(f"An attention mask cannot have the shape {tuple(mask.shape)}.")
    while mask.dim() < 4:
        mask = mask[:, None]
    return (1 - mask.to(dtype)) * torch.finfo(dtype).min


def invert_attention_mask(model: Any, encoder_attention_mask: torch.Tensor) -> torch.Tensor:
    return _additive(encoder_attention_mask, model.dtype)


def create_extended_attention_mask_for_decoder(
    input_shape: Any, attention_mask: torch.Tensor, device: Any = None
) -> torch.Tensor:
    queries, keys = input_shape[1], attention_mask.shape[1]
    return attention_mask[:, None, None].expand(-1, 1, queries, keys).tril(keys - queries)


def get_extended_attention_mask(
    model: Any, attention_mask: torch.Tensor, input_shape: Any, device: Any = None, dtype: torch.dtype | None = None
) -> torch.Tensor:
    if isinstance(device, torch.dtype):  # its third parameter from 5.0
        dtype = device
    if attention_mask.dim() == 2 and getattr(model.config, "is_decoder", False):
        attention_mask = create_extended_attention_mask_for_decoder(input_shape, attention_mask)
    return _additive(attention_mask, dtype or model.dtype)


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
