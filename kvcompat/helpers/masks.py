"""The masks that old attention expects, from whatever the host passes."""

from typing import Any

import torch

from kvcompat.errors import CompatError
from kvcompat.ops.masks import additive, expand_mask, make_causal_mask, prepare_4d_causal_attention_mask

__all__ = ["additive_mask", "decoder_mask", "expand_mask", "make_causal_mask", "padding_only"]

decoder_mask = prepare_4d_causal_attention_mask


def additive_mask(mask: Any, hidden_states: torch.Tensor, cache: Any, layer_idx: int) -> torch.Tensor:
    """A float [batch, 1, queries, keys] mask to add to the scores. Call it before the layer's `update`."""
    batch, queries = hidden_states.shape[:2]
    if _dimensions(mask) == 4:
        return _as_float(mask, hidden_states).expand(batch, -1, -1, -1)
    past = 0 if cache is None else cache.get_seq_length(layer_idx)
    causal = make_causal_mask((batch, queries), hidden_states.dtype, hidden_states.device, past)
    return causal if mask is None else causal.minimum(expand_mask(mask, hidden_states.dtype, queries))


def padding_only(mask: Any, hidden_states: torch.Tensor) -> torch.Tensor | None:
    """A float [batch, 1, 1, keys] mask of the padding alone, or None, for attention that is causal by itself."""
    if mask is None:
        return None
    if _dimensions(mask) == 2:
        return expand_mask(mask, hidden_states.dtype, 1)
    # Nothing lies in the future of the last query, so its row hides only padding.
    return _as_float(mask[:, :, -1:], hidden_states)


def _as_float(mask: torch.Tensor, hidden_states: torch.Tensor) -> torch.Tensor:
    return additive(~mask, hidden_states.dtype) if mask.dtype == torch.bool else mask


def _dimensions(mask: Any) -> int:
    if mask is not None and not torch.is_tensor(mask):
        raise CompatError(
            f"This attention adds its mask to the scores, which it cannot do with a {type(mask).__name__}. "
            'Load the model with attn_implementation="eager" or "sdpa".'
        )
    return 0 if mask is None else mask.ndim
