"""The private methods that the attention of the GPT families had."""

from functools import partial
from typing import Any

import torch

from kvcompat.ops.attention import merge_heads, split_heads
from kvcompat.ops.masks import future
from kvcompat.ops.rotary import Rope


def private_methods(module: Any) -> dict[str, Any]:
    family = module.config.model_type
    found: dict[str, Any] = {
        "_attn": partial(neox_attention, module),
        "_merge_heads": merge_heads,
        "_split_heads": split_heads,
    }
    if family in ("gptj", "codegen"):
        rope = Rope(module.rotary_dim or module.embed_dim)
        cos, sin = rope.table(module.config.max_position_embeddings, torch.device("cpu"), torch.float32).chunk(2, -1)[0]
        found["embed_positions"] = torch.cat([sin, cos], dim=-1)
    if family == "gptj":
        return found | {"_split_heads": _split_unless_rotary, "_get_embed_positions": partial(_table_rows, module)}
    if family == "codegen":
        return found | {"_split_heads": _split_shards}
    return found if family in ("gpt2", "gpt_neox", "gpt_neox_japanese") else {}


def neox_attention(
    module: Any, query: Any, key: Any, value: Any, attention_mask: Any = None, head_mask: Any = None
) -> Any:
    """Causal attention over [batch, heads, tokens, dim] tensors. Returns the output and the weights."""
    config, queries, keys = module.config, query.shape[-2], key.shape[-2]
    scale = query.shape[-1] ** -0.5 if getattr(config, "scale_attn_weights", True) else 1.0
    if getattr(config, "scale_attn_by_inverse_layer_idx", False):
        scale /= module.layer_idx + 1
    if config.model_type in ("gptj", "codegen"):
        query, key = query.float(), key.float()
    # Scaling inside the product keeps half-precision scores from overflowing.
    scores = query.new_zeros(()).baddbmm(query.flatten(0, 1), key.flatten(0, 1).mT, beta=0, alpha=scale)
    scores = scores.unflatten(0, query.shape[:2])
    if not getattr(module, "is_cross_attention", False):
        scores = scores.masked_fill(future(queries, keys - queries, scores.device), torch.finfo(scores.dtype).min)
    if attention_mask is not None:
        scores = scores + attention_mask[..., :keys]
    weights = scores.softmax(-1).to(value.dtype)
    if head_mask is not None:
        weights = weights * head_mask
    rate = getattr(config, "attn_pdrop", None) or getattr(config, "attention_dropout", 0.0)
    weights = torch.nn.functional.dropout(weights, rate, module.training)
    return weights @ value, weights


def _split_unless_rotary(tensor: torch.Tensor, heads: int, size: int, rotary: bool) -> torch.Tensor:
    return tensor.unflatten(-1, (heads, size)) if rotary else split_heads(tensor, heads, size)


def _split_shards(tensor: torch.Tensor, heads: int, size: int, mp_num: int) -> torch.Tensor:
    return tensor.reshape(*tensor.shape[:-2], heads, size)


def _table_rows(module: Any, position_ids: torch.Tensor) -> torch.Tensor:
    return module.embed_positions.to(position_ids.device).repeat(len(position_ids), 1, 1)
