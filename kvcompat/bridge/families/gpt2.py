"""GPT-2."""

from typing import Any

import torch

from kvcompat import history
from kvcompat.bridge.families.base import Family
from kvcompat.dating.functions import named
from kvcompat.dating.origin import users_method
from kvcompat.history.releases import Release
from kvcompat.host import capabilities
from kvcompat.host.compiler import is_compiling
from kvcompat.legacy import attention
from kvcompat.legacy.calls import old_call
from kvcompat.ops.attention import merge_heads, split_heads
from kvcompat.patching import journal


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


def _asking_the_module(original: Any) -> Any:
    """`eager_attention_forward` once masked heads, hid the future itself, and took its scale from the module."""

    def eager_attention_forward(module: Any, *args: Any, **kwargs: Any) -> Any:
        if len(args) > 4 or "scaling" in kwargs or is_compiling() or old_call.get() is None:
            return original(module, *args, **kwargs)
        given = named(("query", "key", "value", "attention_mask"), args, kwargs)
        mask = attention.cut(given["attention_mask"], given["key"])
        mixed, weights = _attn(module, given["query"], given["key"], given["value"], mask, given.get("head_mask"))
        return mixed.transpose(1, 2), weights

    return eager_attention_forward


class GPT2(Family):
    is_described = has_known_layout = has_known_projections = applies_causality = True
    has_fused_forward = False
    methods_changed = history.TRANSPOSED_ATTENTION
    converters_end = history.NO_HEAD_MASK

    def renews_attention(self, release: Release) -> bool:
        return release >= self.milestones.takes_cache

    def attributes(self) -> dict[str, Any]:
        return {
            **super().attributes(),
            "_attn": _attn,
            "_split_heads": staticmethod(split_heads),
            "_merge_heads": staticmethod(merge_heads),
            **attention.causal_buffers(masked_bias=-1e4),
        }

    def old_methods(self) -> dict[str, Any]:
        return {"_upcast_and_reordered_attn": _upcast_and_reordered_attn}

    def names(self) -> dict[str, Any]:
        return {}

    def other_attributes(self) -> dict[type, dict[str, Any]]:
        return super().other_attributes() | {self.head_class: {"model_parallel": False, "device_map": None}}

    def install(self) -> None:
        if capabilities.lacks_head_mask and not users_method(self.modeling, "eager_attention_forward"):
            journal.wrap(self.modeling, "eager_attention_forward", _asking_the_module)

    def attention_arguments(self, config: Any, index: int | None) -> dict[str, Any]:
        return {"config": config, "layer_idx": index}

    def project(self, module: Any, hidden: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return module.c_attn(hidden).split(module.split_size, dim=2)

    def project_back(self, module: Any, merged: torch.Tensor) -> torch.Tensor:
        return module.resid_dropout(module.c_proj(merged))

    def scale(self, module: Any, index: int, size: int) -> float:
        scale = size**-0.5 if module.scale_attn_weights else 1.0
        return scale / (index + 1) if module.scale_attn_by_inverse_layer_idx else scale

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
        q, k, v = (
            module._split_heads(x, module.num_heads, module.head_dim) for x in self.project(module, hidden_states)
        )
        present = attention.append(layer_past, k, v)
        attend = module._upcast_and_reordered_attn if module.reorder_and_upcast_attn else module._attn
        mixed, weights = attend(q, *present, attention.cut(attention_mask, present[0]), head_mask)
        output = self.project_back(module, module._merge_heads(mixed, module.num_heads, module.head_dim))
        results = output, present if use_cache else None
        return (*results, weights) if output_attentions else results
