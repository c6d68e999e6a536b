"""The old mask builders. Additive masks are 0 where a key is visible; boolean ones are True where it is hidden."""

from collections.abc import Sequence
from typing import Any

import torch

from kvcompat.dating.functions import named

#: On the mask of a step of `generate`, whose new tokens are never padding: whether any earlier one is.
PADDED = "_kvcompat_padded"


def is_padded(mask: torch.Tensor | None) -> bool:
    """Of a 2-D mask. Reading it waits for the device."""
    if mask is None:
        return False
    return not mask.all() if (known := getattr(mask, PADDED, None)) is None else known


def moved(mask: torch.Tensor, device: torch.device) -> torch.Tensor:
    there = mask.to(device)
    if hasattr(mask, PADDED):
        setattr(there, PADDED, getattr(mask, PADDED))
    return there


def additive(hidden: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, torch.finfo(dtype).min)


def columns_after(stored: int, new: torch.Tensor) -> torch.Tensor:
    """The places in a cache for the tokens of a [batch, tokens, ...] tensor."""
    return torch.arange(stored, stored + new.shape[1], device=new.device)


def future(queries: int, past: int, device: Any, window: int | None = None) -> torch.Tensor:
    """[queries, past + queries], True for the keys after a query, and for those `window` or more before it."""
    return _hidden_from(torch.arange(past, past + queries, device=device), past + queries, window)


def _hidden_from(columns: torch.Tensor, width: int, window: int | None) -> torch.Tensor:
    age = columns[:, None] - torch.arange(width, device=columns.device)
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


def prepare_4d_causal_attention_mask_with_cache_position(
    attention_mask: torch.Tensor | None,
    sequence_length: int,
    target_length: int,
    dtype: torch.dtype,
    *args: Any,
    **kwargs: Any,
) -> torch.Tensor:
    """What stood between the dtype and `cache_position` changed twice, and says nothing new."""
    if attention_mask is not None and attention_mask.dim() == 4:
        return attention_mask
    first = next((index for index, value in enumerate(args) if torch.is_tensor(value)), len(args))
    given = named(("cache_position", "batch_size", "config"), args[first:], kwargs)
    window = getattr(given.get("config"), "sliding_window", None)
    return by_columns(attention_mask, given["cache_position"], given["batch_size"], target_length, dtype, window)


def by_columns(
    padding: torch.Tensor | None, columns: torch.Tensor, batch: int, width: int, dtype: torch.dtype, window: int | None
) -> torch.Tensor:
    """The mask of 4.38 and later: a query sees the keys up to its own slot in the cache."""
    hidden = _hidden_from(columns, width, window).repeat(batch, 1, 1, 1)
    if padding is not None:
        hidden[..., : padding.shape[-1]] |= padding[:, None, None, :width].to(columns.device) == 0
    return additive(hidden, dtype)


def sdpa_needs_none(padding: torch.Tensor | None, queries: int, stored: int, window: int | None) -> bool:
    """Whether sdpa's own `is_causal` does the job."""
    fits = window is None or stored + queries < window
    return fits and (queries == 1 or stored == 0) and not is_padded(padding)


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


def with_alibi(mask: torch.Tensor, alibi: torch.Tensor, config: Any) -> torch.Tensor:
    """Since it takes a Cache, Falcon adds its position bias through the mask."""
    heads = config.num_attention_heads
    bias = alibi.view(-1, heads, 1, alibi.shape[-1]) / (config.hidden_size // heads) ** 0.5
    return torch.where(mask < -1, torch.finfo(bias.dtype).min, bias)


def expand_bloom_mask(mask: torch.Tensor, tgt_length: int | None) -> torch.Tensor:
    return (mask == 0)[:, None, None].expand(-1, 1, mask.shape[1] if tgt_length is None else tgt_length, -1)


def positions_from(mask: torch.Tensor, of_padding: int = 1) -> torch.Tensor:
    return (mask.long().cumsum(-1) - 1).masked_fill(mask == 0, of_padding)
