"""The old mask builders. Additive masks are 0 where a key is visible; boolean ones are True where it is hidden."""

from collections.abc import Sequence
from typing import Any

import torch


def additive(hidden: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, torch.finfo(dtype).min)


def future(queries: int, past: int, device: Any, window: int | None = None) -> torch.Tensor:
    """[queries, past + queries], True for the keys after a query, and for those `window` or more before it."""
    age = torch.arange(past, past + queries, device=device)[:, None] - torch.arange(past + queries, device=device)
    return age < 0 if window is None else (age < 0) | (age >= window)


def make_causal_mask(
    input_ids_shape: Sequence[int],
    dtype: torch.dtype,
    device: Any = None,
    past_key_values_length: int = 0,
    sliding_window: int | None = None,
) -> torch.Tensor:
    batch, queries = input_ids_shape
    return additive(future(queries, past_key_values_length, device, sliding_window), dtype).expand(batch, 1, -1, -1)


def expand_mask(mask: torch.Tensor, dtype: torch.dtype, tgt_len: int | None = None) -> torch.Tensor:
    queries = mask.shape[1] if tgt_len is None else tgt_len
    return additive((mask != 1)[:, None, None].expand(-1, 1, queries, -1), dtype)


def prepare_4d_causal_attention_mask(
    attention_mask: torch.Tensor | None,
    input_shape: Sequence[int],
    inputs_embeds: torch.Tensor,
    past_key_values_length: int,
    sliding_window: int | None = None,
) -> torch.Tensor | None:
    """Causality plus padding. It is a sum, so a key hidden by both is -inf: rows of padding depend on that."""
    dtype, device, queries = inputs_embeds.dtype, inputs_embeds.device, input_shape[-1]
    padding = None if attention_mask is None else expand_mask(attention_mask, dtype, queries).to(device)
    if queries == 1 and sliding_window is None:
        return padding
    causal = make_causal_mask(input_shape, dtype, device, past_key_values_length, sliding_window)
    return causal if padding is None else causal + padding


def prepare_4d_causal_attention_mask_for_sdpa(
    attention_mask: torch.Tensor | None,
    input_shape: Sequence[int],
    inputs_embeds: torch.Tensor,
    past_key_values_length: int,
    sliding_window: int | None = None,
) -> torch.Tensor | None:
    """None where sdpa's own `is_causal` does the job."""
    queries = input_shape[-1]
    unpadded = attention_mask is None or bool(attention_mask.all())
    fits = sliding_window is None or past_key_values_length + queries < sliding_window
    if unpadded and fits and (queries == 1 or past_key_values_length == 0):
        return None
    return prepare_4d_causal_attention_mask(
        attention_mask, input_shape, inputs_embeds, past_key_values_length, sliding_window
    )


def prepare_4d_attention_mask_for_sdpa(
    mask: torch.Tensor, dtype: torch.dtype, tgt_len: int | None = None
) -> torch.Tensor | None:
    return None if mask.all() else expand_mask(mask, dtype, tgt_len)


def prepare_4d_causal_attention_mask_with_cache_position(
    attention_mask: torch.Tensor | None,
    sequence_length: int,
    target_length: int,
    dtype: torch.dtype,
    device: Any = None,
    *,
    cache_position: torch.Tensor,
    batch_size: int,
    **unused: Any,
) -> torch.Tensor:
    if attention_mask is not None and attention_mask.dim() == 4:
        return attention_mask
    hidden = torch.arange(target_length, device=cache_position.device) > cache_position[:, None]
    hidden = hidden.repeat(batch_size, 1, 1, 1)
    if attention_mask is not None:
        hidden[..., : attention_mask.shape[-1]] |= attention_mask[:, None, None] == 0
    return additive(hidden, dtype).to(device)


def prepare_decoder_attention_mask(self: Any, *args: Any, **kwargs: Any) -> torch.Tensor | None:
    """The method that decoders had up to 4.34."""
    return prepare_4d_causal_attention_mask(*args, **kwargs)


def make_sliding_window_causal_mask(
    input_ids_shape: Sequence[int],
    dtype: torch.dtype,
    device: Any = None,
    past_key_values_length: int = 0,
    sliding_window: int = 4096,
) -> torch.Tensor:
    """Mistral's in 4.34: the window is one token wider than its name, and never hides a cached key."""
    batch, queries = input_ids_shape
    hidden = future(queries, 0, device, sliding_window + 1)
    mask = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)
    return torch.nn.functional.pad(mask, (past_key_values_length, 0)).expand(batch, 1, -1, -1)


def make_boolean_causal_mask(input_ids_shape: Sequence[int], device: Any, past_key_values_length: int) -> torch.Tensor:
    batch, queries = input_ids_shape
    return future(queries, past_key_values_length, device).expand(batch, 1, -1, -1)


def expand_boolean_mask(mask: torch.Tensor, past_key_values_length: int | None) -> torch.Tensor:
    return (mask == 0)[:, None, None].expand(-1, 1, mask.shape[1] - (past_key_values_length or 0), -1)
