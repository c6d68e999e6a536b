"""GPT-2."""

from typing import Any

import torch

from kvcompat.bridge.families.base import Family
from kvcompat.legacy import attention


def _attn(
    self: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any = None,
    head_mask: Any = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    scores = query @ key.mT
    if self.scale_attn_weights:
        scores = scores / scores.new_full((), value.shape[-1] ** 0.5)
    if self.scale_attn_by_inverse_layer_idx:
        scores = scores / (self.layer_idx + 1)
    weights = self.attn_dropout(attention.causal_softmax(self, scores, attention_mask).to(value.dtype))
    if head_mask is not None:
        weights = weights * head_mask
    return weights @ value, weights


def _upcast_and_reordered_attn(self: Any, query: torch.Tensor, key: torch.Tensor, *rest: Any) -> Any:
    with torch.autocast(query.device.type, enabled=False):
        return _attn(self, query.float(), key.float(), *rest)


class GPT2(Family):
    name, prefix = "gpt2", "GPT2"
    layer_suffix, head_suffix = "Block", "LMHeadModel"
    layers_attribute, attention_attribute = "h", "attn"
    past_keyword = "layer_past"
    keywords = ("layer_past", "attention_mask", "head_mask", "use_cache", "output_attentions")
    hidden_by_keyword = False
    present_comes_second = applies_causality = always_had_layer_index = True
    rotary = None

    def attributes(self) -> dict[str, Any]:
        return {
            "_attn": _attn,
            "_split_heads": staticmethod(attention.split_heads),
            "_merge_heads": staticmethod(attention.merge_heads),
            **attention.causal_buffers(masked_bias=-1e4),
        }

    def old_methods(self) -> dict[str, Any]:
        return {"_upcast_and_reordered_attn": _upcast_and_reordered_attn}

    def names(self) -> dict[str, Any]:
        return {}

    def attention_arguments(self, config: Any, index: int | None) -> dict[str, Any]:
        return {"config": config, "layer_idx": index}

    def forward(
        self,
        module: Any,
        hidden_states: torch.Tensor,
        layer_past: Any = None,
        attention_mask: Any = None,
        head_mask: Any = None,
        encoder_hidden_states: None = None,
        encoder_attention_mask: None = None,
        use_cache: bool = False,
        output_attentions: bool = False,
        **unused: Any,
    ) -> tuple[Any, ...]:
        projected = module.c_attn(hidden_states).split(module.split_size, dim=2)
        q, k, v = (module._split_heads(x, module.num_heads, module.head_dim) for x in projected)
        present = attention.append(layer_past, k, v)
        attend = module._upcast_and_reordered_attn if module.reorder_and_upcast_attn else module._attn
        mixed, weights = attend(q, *present, attention_mask, head_mask)
        output = module.resid_dropout(module.c_proj(module._merge_heads(mixed, module.num_heads, module.head_dim)))
        results = output, present if use_cache else None
        return (*results, weights) if output_attentions else results
