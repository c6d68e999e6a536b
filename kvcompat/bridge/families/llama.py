"""Llama, and the families that copied its attention."""

import math
from typing import Any

import torch
from torch import nn

from kvcompat import history
from kvcompat.bridge.families.base import Family
from kvcompat.history.releases import Release
from kvcompat.host import rope
from kvcompat.legacy import attention
from kvcompat.legacy.attributes import Restored
from kvcompat.legacy.calls import old_call
from kvcompat.legacy.rotary import RotaryEmbedding
from kvcompat.ops import masks
from kvcompat.ops.attention import merge_heads


class Llama(Family):
    has_fused_forward = has_known_layout = has_known_projections = is_described = True
    rotary = RotaryEmbedding

    def attributes(self) -> dict[str, Any]:
        return {
            **super().attributes(),
            "rotary_emb": attention.layer_rotary(),
            "_init_rope": attention.init_rope(),
            "_shape": attention.shape_heads,
        }

    def angles(self, module: Any, values: torch.Tensor, past: Any, positions: torch.Tensor) -> Any:
        call = old_call.get()
        if call is not None and call.release >= self.milestones.rotates_rows:
            return module.rotary_emb(values, positions)
        return attention.tables_for(module, values, past, positions)

    def forward(
        self,
        module: Any,
        hidden_states: torch.Tensor,
        attention_mask: torch.Tensor | None = None,
        position_ids: Any = None,
        past_key_value: Any = None,
        output_attentions: bool = False,
        use_cache: bool = False,
        padding_mask: Any = None,
        position_embeddings: Any = None,
        backend: str = "eager",
        **unused: Any,
    ) -> tuple[Any, ...]:
        q, k, v = self.heads(module, hidden_states)
        cos, sin = position_embeddings or self.angles(module, v, past_key_value, position_ids)
        q, k = self.modeling.apply_rotary_pos_emb(q, k, cos, sin, *([position_ids] if cos.dim() != 3 else []))
        present = attention.append(past_key_value, k, v, cos=cos, sin=sin)
        mask = attention.cut(attention_mask, present[0]) if getattr(attention_mask, "ndim", 4) == 4 else attention_mask
        dropout = getattr(module, "attention_dropout", 0.0) * module.training
        if kernel := self.kernel(module, backend):
            window = self.window(module.config, module.layer_idx or 0) if "flash" in backend else None
            mixed, weights = kernel(module, q, *present, mask, dropout=dropout, sliding_window=window)
            output = module.o_proj(mixed.flatten(2))
        else:
            k, v = (self.modeling.repeat_kv(x, module.num_key_value_groups) for x in present)
            scores = q @ k.mT / math.sqrt(module.head_dim)
            weights = (scores if mask is None else scores + mask).softmax(-1, dtype=torch.float32).to(q.dtype)
            weights = nn.functional.dropout(weights, dropout)
            output = module.o_proj(merge_heads(weights @ v))
        return output, weights if output_attentions else None, present if use_cache else None


class Mistral(Llama):
    def names(self) -> dict[str, Any]:
        return {**super().names(), "_make_sliding_window_causal_mask": masks.make_sliding_window_causal_mask}

    def causal_mask(
        self, padding: torch.Tensor, hidden: torch.Tensor, stored: int, release: Release, window: int | None
    ) -> torch.Tensor | None:
        if release not in history.MISTRAL_FIRST_WINDOW or window is None:
            return super().causal_mask(padding, hidden, stored, release, window)
        mask = masks.expand_mask(padding, hidden.dtype, hidden.shape[1])
        if hidden.shape[1] == 1:
            return mask
        return mask + masks.make_sliding_window_causal_mask(hidden.shape[:2], mask.dtype, mask.device, stored, window)


class Phi3(Llama):
    def counts_stored(self, release: Release) -> bool:
        return release < self.milestones.no_present  # its head did not pass the argument on

    def attributes(self) -> dict[str, Any]:
        return {
            **super().attributes(),
            "rope_scaling": Restored(lambda module: rope.rope_scaling(module.config)),
        }

    def project(self, module: Any, hidden: torch.Tensor) -> tuple[torch.Tensor, ...]:
        keys, queries = (heads * module.head_dim for heads in self.head_counts(module.config))
        return module.qkv_proj(hidden).split((queries, keys, keys), dim=-1)

    def angles(self, module: Any, values: torch.Tensor, past: Any, positions: torch.Tensor) -> Any:
        return module.rotary_emb(values, positions, seq_len=attention.table_length(module, past, positions))
