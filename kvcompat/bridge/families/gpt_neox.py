"""GPT-NeoX, which Pythia is, and its Japanese cousin."""

from typing import Any

import torch
from torch import nn

from kvcompat import history
from kvcompat.bridge.families.base import Family
from kvcompat.history.releases import Release
from kvcompat.host.cache import Cache
from kvcompat.host.version import RELEASE
from kvcompat.legacy import attention
from kvcompat.legacy.attributes import Restored
from kvcompat.legacy.rotary import RotaryEmbedding
from kvcompat.ops.attention import merge_heads, split_heads

_MOVED = {"rotary_emb_base": "rope_theta", "rotary_pct": "partial_rotary_factor"}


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
    weights, dropout = weights if head_mask is None else weights * head_mask, self.attention_dropout
    weights = dropout(weights) if callable(dropout) else nn.functional.dropout(weights, dropout, self.training)
    return weights @ value, weights


class GPTNeoX(Family):
    is_described = has_known_layout = has_known_projections = applies_causality = True
    has_fused_forward = False
    methods_changed = history.TRANSPOSED_ATTENTION
    rotary = GPTNeoXRotaryEmbedding

    def renews_attention(self, release: Release) -> bool:
        return release >= self.milestones.takes_cache

    def attributes(self) -> dict[str, Any]:
        return {
            **super().attributes(),
            "norm_factor": Restored(lambda module: module.head_size**-0.5),
            "rotary_emb": attention.layer_rotary(GPTNeoXRotaryEmbedding),
            "_init_rope": attention.init_rope(GPTNeoXRotaryEmbedding),
            "_attn": _attn,
            "_attn_projections_and_rope": lambda module, *args, **kwargs: self.rotated(module, *args, **kwargs),
            "_split_heads": staticmethod(split_heads),
            "_merge_heads": staticmethod(merge_heads),
            **attention.causal_buffers(masked_bias=-1e9),
        }

    def old_methods(self) -> dict[str, Any]:
        return {} if self.host_takes_tuples else {"_attn_projections_and_rope": self.rotated}

    def other_attributes(self) -> dict[type, dict[str, Any]]:
        return super().other_attributes() | {self.head_class: {"embed_out": Restored(lambda model: model.lm_head)}}

    def names(self) -> dict[str, Any]:
        return {"RotaryEmbedding": self.rotary_class}

    def config_attributes(self) -> dict[str, str]:
        return _MOVED

    def heads(self, module: Any, hidden: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return split_heads(module.query_key_value(hidden), -1, 3 * module.head_size).chunk(3, -1)

    def project_back(self, module: Any, merged: torch.Tensor) -> torch.Tensor:
        return module.dense(merged)

    def rotated(
        self,
        module: Any,
        hidden_states: torch.Tensor,
        position_ids: torch.Tensor,
        layer_past: Any = None,
        use_cache: bool = False,
        cache_position: Any = None,
        position_embeddings: Any = None,
    ) -> tuple[Any, ...]:
        """The rotated queries, all keys and values, and the cache to return."""
        past = layer_past
        if isinstance(past, Cache):
            past = attention.CacheLayer(past, module.layer_idx, 0, {"cache_position": cache_position})
        q, k, v = self.heads(module, hidden_states)
        cos, sin = position_embeddings or attention.tables_for(module, v, past, position_ids)
        cut = module.rotary_ndims
        turned = self.modeling.apply_rotary_pos_emb(q[..., :cut], k[..., :cut], cos, sin, position_ids)
        q, k = (torch.cat((start, x[..., cut:]), dim=-1) for start, x in zip(turned, (q, k), strict=True))
        k, v = attention.append(past, k, v, cos=cos, sin=sin)
        return q, k, v, layer_past if isinstance(layer_past, Cache) else (k, v) if use_cache else None

    def forward(  # type: ignore[override]
        self,
        module: Any,
        hidden_states: torch.Tensor,
        attention_mask: Any,
        position_ids: torch.Tensor,
        head_mask: Any = None,
        layer_past: Any = None,
        use_cache: bool = False,
        output_attentions: bool = False,
        position_embeddings: Any = None,
        **unused: Any,
    ) -> tuple[Any, ...]:
        q, k, v, present = self.rotated(
            module, hidden_states, position_ids, layer_past, use_cache, None, position_embeddings
        )
        mixed, weights = module._attn(q, k, v, attention.cut(attention_mask, k), head_mask)
        results = module.dense(merge_heads(mixed)), present
        return (*results, weights) if output_attentions else results


class GPTNeoXJapanese(Family):
    is_described = has_known_projections = applies_causality = True
    methods_changed = history.NO_HEAD_MASK
    heads = GPTNeoX.heads

    def scale(self, module: Any, index: int, size: int) -> float:
        return size**-0.5

    def results(self, module: Any, merged: torch.Tensor, given: dict[str, Any]) -> tuple[Any, ...]:
        return self.nested((module.dense(merged), None, module.dense_bias), RELEASE)

    def names(self) -> dict[str, Any]:
        return {"RotaryEmbedding": self.rotary_class}

    def config_attributes(self) -> dict[str, str]:
        return _MOVED

    def old_methods(self) -> dict[str, Any]:
        return {} if self.host_takes_tuples else {"_attn": attention.taking_head_mask(self.attention_class._attn)}

    def nested(self, results: tuple[Any, ...], release: Release) -> tuple[Any, ...]:
        return (results[:-1], results[-1]) if release < self.milestones.no_present else results
