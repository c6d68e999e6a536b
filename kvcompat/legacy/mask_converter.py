"""The names of `modeling_attn_mask_utils`, for a host that lacks them. They do what its last version did."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kvcompat.host.compiler import is_compiling
from kvcompat.ops import masks


@dataclass
class AttentionMaskConverter:
    is_causal: bool
    sliding_window: int | None = None

    _expand_mask = staticmethod(masks.expand_mask)

    def to_causal_4d(
        self, batch_size: int, query_length: int, key_value_length: int, dtype: torch.dtype, device: Any = "cpu"
    ) -> torch.Tensor | None:
        if not self.is_causal:
            raise ValueError("Only a converter with is_causal=True makes causal masks.")
        if query_length == 1 and self.sliding_window is None:
            return None
        past = key_value_length - query_length
        return self._make_causal_mask((batch_size, query_length), dtype, device, past, self.sliding_window)

    def to_4d(
        self, attention_mask_2d: torch.Tensor, query_length: int, dtype: torch.dtype, key_value_length: Any = None
    ) -> torch.Tensor:
        padding = self._expand_mask(attention_mask_2d, dtype, query_length)
        if not self.is_causal and self.sliding_window is None:
            return padding
        causal = self.to_causal_4d(len(padding), query_length, key_value_length, dtype, padding.device)
        return padding if causal is None else torch.minimum(causal, padding)

    @staticmethod
    def _make_causal_mask(
        input_ids_shape: Sequence[int],
        dtype: torch.dtype,
        device: Any,
        past_key_values_length: int = 0,
        sliding_window: int | None = None,
    ) -> torch.Tensor:
        width = None if sliding_window is None else sliding_window + 1
        return masks.make_causal_mask(input_ids_shape, dtype, device, past_key_values_length, width)

    @staticmethod
    def _unmask_unattended(expanded_mask: torch.Tensor, min_dtype: float) -> torch.Tensor:
        """Some of sdpa's kernels give NaN for a query that sees no key."""
        return expanded_mask.masked_fill((expanded_mask == min_dtype).all(-1, keepdim=True), 0)

    @staticmethod
    def _ignore_causal_mask_sdpa(
        attention_mask: torch.Tensor | None,
        inputs_embeds: torch.Tensor,
        past_key_values_length: int,
        sliding_window: int | None = None,
        is_training: bool = False,
    ) -> bool:
        if attention_mask is None:
            may_skip = is_training or not is_compiling()
        else:
            may_skip = attention_mask.dim() != 4 and not is_compiling()
        queries = inputs_embeds.shape[1]
        return may_skip and masks.sdpa_needs_none(attention_mask, queries, past_key_values_length, sliding_window)


def _create_4d_causal_attention_mask(
    input_shape: Sequence[int],
    dtype: torch.dtype,
    device: Any,
    past_key_values_length: int = 0,
    sliding_window: int | None = None,
) -> torch.Tensor | None:
    batch, queries = input_shape[0], input_shape[-1]
    converter = AttentionMaskConverter(True, sliding_window)
    return converter.to_causal_4d(batch, queries, past_key_values_length + queries, dtype, device)


def _prepare_4d_causal_attention_mask(
    attention_mask: torch.Tensor | None,
    input_shape: Sequence[int],
    inputs_embeds: torch.Tensor,
    past_key_values_length: int,
    sliding_window: int | None = None,
) -> torch.Tensor | None:
    dtype, queries = inputs_embeds.dtype, input_shape[-1]
    keys = past_key_values_length + queries
    if attention_mask is None or attention_mask.dim() not in (2, 4):
        return _create_4d_causal_attention_mask(
            input_shape, dtype, inputs_embeds.device, past_key_values_length, sliding_window
        )
    if attention_mask.dim() == 2:
        return AttentionMaskConverter(True, sliding_window).to_4d(attention_mask, queries, dtype, keys)
    if attention_mask.shape != (wanted := (input_shape[0], 1, queries, keys)):
        raise ValueError(f"This call takes a 4-D mask of shape {wanted}, not {tuple(attention_mask.shape)}.")
    return masks.additive(attention_mask != 1, dtype)


def _prepare_4d_causal_attention_mask_for_sdpa(
    attention_mask: torch.Tensor | None,
    input_shape: Sequence[int],
    inputs_embeds: torch.Tensor,
    past_key_values_length: int,
    sliding_window: int | None = None,
) -> torch.Tensor | None:
    rest = inputs_embeds, past_key_values_length, sliding_window
    if AttentionMaskConverter._ignore_causal_mask_sdpa(attention_mask, *rest):
        return None
    is_whole = attention_mask is not None and attention_mask.dim() == 4
    mask = attention_mask if is_whole else _prepare_4d_causal_attention_mask(attention_mask, input_shape, *rest)
    if mask is None or mask.is_cpu:
        return mask
    return AttentionMaskConverter._unmask_unattended(mask, torch.finfo(inputs_embeds.dtype).min)


def _prepare_4d_attention_mask_for_sdpa(
    mask: torch.Tensor, dtype: torch.dtype, tgt_len: int | None = None
) -> torch.Tensor | None:
    return None if not is_compiling() and mask.all() else masks.expand_mask(mask, dtype, tgt_len)


#: Those that modeling modules imported.
BUILDERS = {
    "_prepare_4d_attention_mask": masks.expand_mask,
    "_prepare_4d_attention_mask_for_sdpa": _prepare_4d_attention_mask_for_sdpa,
    "_prepare_4d_causal_attention_mask": _prepare_4d_causal_attention_mask,
    "_prepare_4d_causal_attention_mask_for_sdpa": _prepare_4d_causal_attention_mask_for_sdpa,
}
NAMES = BUILDERS | {it.__name__: it for it in (AttentionMaskConverter, _create_4d_causal_attention_mask)}
