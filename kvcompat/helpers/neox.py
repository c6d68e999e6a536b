"""The `_attn` method that GPT-NeoX's attention module used to have."""

from typing import Any

import torch

from kvcompat.ops.masks import future


def neox_attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None = None,
    head_mask: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Causal attention over [batch, heads, tokens, dim] tensors. Returns the output and the weights."""
    queries, keys = query.shape[-2], key.shape[-2]
    # Scaling inside the product keeps half-precision scores from overflowing.
    scores = query.new_zeros(()).baddbmm(
        query.flatten(0, 1), key.flatten(0, 1).mT, beta=0, alpha=module.head_size**-0.5
    )
    scores = scores.unflatten(0, query.shape[:2])
    scores = scores.masked_fill(future(queries, keys - queries, scores.device), torch.finfo(scores.dtype).min)
    if attention_mask is not None:
        scores = scores + attention_mask[..., :keys]
    weights = scores.softmax(-1).to(value.dtype)
    if head_mask is not None:
        weights = weights * head_mask
    weights = torch.nn.functional.dropout(weights, module.config.attention_dropout, module.training)
    return weights @ value, weights
