"""GPT-NeoX and Pythia."""

from typing import Any

import torch

from kvcompat.bridge.families.base import Family
from kvcompat.legacy import attention
from kvcompat.legacy.attributes import Restored
from kvcompat.legacy.rotary import RotaryEmbedding


class GPTNeoXRotaryEmbedding(RotaryEmbedding):
    has_neox_quirks = True


def _attn(
    self: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any = None,
    head_mask: Any = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    # Scaling inside the product rounds differently from scaling after it, and Pythia's scores are large.
    scores = query.new_zeros(()).baddbmm(query.flatten(0, 1), key.flatten(0, 1).mT, alpha=self.norm_factor)
    weights = attention.causal_softmax(self, scores.unflatten(0, query.shape[:2]), attention_mask).to(value.dtype)
    weights = self.attention_dropout(weights if head_mask is None else weights * head_mask)
    return weights @ value, weights


class GPTNeoX(Family):
    name, prefix = "gpt_neox", "GPTNeoX"
    layer_suffix, attention_attribute = "Layer", "attention"
    past_keyword = "layer_past"
    keywords = ("attention_mask", "position_ids", "layer_past", "head_mask", "use_cache", "output_attentions")
    hidden_by_keyword = False
    present_comes_second = applies_causality = True
    rotary = GPTNeoXRotaryEmbedding

    def attributes(self) -> dict[str, Any]:
        return {
            "hidden_size": attention.from_config("hidden_size"),
            "num_attention_heads": attention.from_config("num_attention_heads"),
            "norm_factor": Restored(lambda module: module.head_size**-0.5),
            "attention_dropout": attention.dropout_module(),
            "rotary_emb": attention.layer_rotary(GPTNeoXRotaryEmbedding),
            "_attn": _attn,
            "_split_heads": staticmethod(attention.split_heads),
            "_merge_heads": staticmethod(attention.merge_heads),
            **attention.causal_buffers(masked_bias=-1e9),
        }

    def names(self) -> dict[str, Any]:
        return {"RotaryEmbedding": self.stock_class("RotaryEmbedding")}

    def config_attributes(self) -> dict[str, str]:
        return {"rotary_emb_base": "rope_theta", "rope_theta": "rope_theta", "rotary_pct": "partial_rotary_factor"}

    def forward(
        self,
        module: Any,
        hidden_states: torch.Tensor,
        attention_mask: Any,
        position_ids: torch.Tensor,
        head_mask: Any = None,
        layer_past: Any = None,
        use_cache: bool = False,
        output_attentions: bool = False,
        **unused: Any,
    ) -> tuple[Any, ...]:
        q, k, v = attention.split_heads(module.query_key_value(hidden_states), -1, 3 * module.head_size).chunk(3, -1)
        cos, sin = module.rotary_emb(v, seq_len=attention.table_length(layer_past, position_ids))
        cut = module.rotary_ndims
        turned = self.modeling.apply_rotary_pos_emb(q[..., :cut], k[..., :cut], cos, sin, position_ids)
        q, k = (torch.cat((start, x[..., cut:]), dim=-1) for start, x in zip(turned, (q, k), strict=True))
        present = attention.append(layer_past, k, v)
        mixed, weights = module._attn(q, *present, attention_mask, head_mask)
        results = module.dense(attention.merge_heads(mixed)), present if use_cache else None
        return (*results, weights) if output_attentions else results
