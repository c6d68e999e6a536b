"""The mask methods that every model used to inherit."""

from typing import Any

import torch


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
