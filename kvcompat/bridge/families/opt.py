"""OPT, and the other decoders that copied BART's attention."""

import inspect
from typing import Any

import torch
from torch import nn

from kvcompat import history
from kvcompat.bridge.context import current_step
from kvcompat.bridge.detect.usage import Usage
from kvcompat.bridge.families.base import Family
from kvcompat.dating.dates import Date
from kvcompat.dating.functions import named
from kvcompat.history.releases import Release
from kvcompat.host.attention import takeover
from kvcompat.legacy import attention
from kvcompat.legacy.attributes import Restored
from kvcompat.ops.attention import merge_heads
from kvcompat.patching import journal

_OLD_CONSTRUCTOR = ("embed_dim", "num_heads", "dropout", "is_decoder", "bias")


class XGLM(Family):
    is_described = True


class _SkipsPadding(Family):
    """Its positions are learned, and are counted from the mask."""

    is_described = positions_follow_mask = True
    pad_position = -1

    def install(self) -> None:
        if "position_ids" in self.decoder_keywords:
            return

        # This release's decoder cannot be told positions, and takes them from a cache that the bridge withholds.
        def with_positions(original: Any) -> Any:
            def forward(embedding: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
                step = takeover.call or current_step.get()
                if step is None:
                    return original(embedding, *args, **kwargs)
                positions = step.positions.to(embedding.weight.device)
                return nn.Embedding.forward(embedding, positions + embedding.offset)

            return forward

        journal.wrap(self.stock_class(f"{self.prefix}LearnedPositionalEmbedding"), "forward", with_positions)

    def default_positions(self, padding: torch.Tensor | None, stored: int, like: torch.Tensor) -> torch.Tensor:
        if padding is None or padding.dim() != 2:
            return super().default_positions(padding, stored, like)
        padding = nn.functional.pad(padding.long(), (max(stored + like.shape[1] - padding.shape[1], 0), 0), value=1)
        return (padding.cumsum(1) * padding - 1)[:, -like.shape[1] :]


class BioGpt(_SkipsPadding):
    def counts_by_mask(self, date: Date) -> bool:
        return date.is_before(history.BIOGPT_IGNORES_PADDING) and "position_ids" in self.decoder_keywords


class OPT(_SkipsPadding):
    has_known_layout, has_known_projections, has_fused_forward = True, True, False

    def renews_attention(self, release: Release) -> bool:
        return release >= self.milestones.takes_cache

    def guess_release(self, usage: Usage) -> Release:
        is_late = "position_ids" in usage.parameters or usage.names & {"_use_sdpa", "_update_causal_mask"}
        return history.OPT_POSITIONS if is_late else super().guess_release(usage)

    def attributes(self) -> dict[str, Any]:
        return {**super().attributes(), "is_decoder": Restored(lambda _: True)}

    def attention_arguments(self, config: Any, index: int | None) -> dict[str, Any]:
        values = config.hidden_size, config.num_attention_heads, config.attention_dropout, True, config.enable_bias
        return dict(zip(_OLD_CONSTRUCTOR, values, strict=True))

    def adapt_constructor(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        is_old = isinstance(args[0], int) if args else "embed_dim" in kwargs and "config" not in kwargs
        takes = inspect.signature(self.attention_class.__init__).parameters
        if not is_old or "embed_dim" in takes:
            return args, kwargs
        old = {"dropout": 0.0, "is_decoder": False, "bias": True, **named(_OLD_CONSTRUCTOR, args, kwargs)}
        config = self.modeling.OPTConfig(
            hidden_size=old["embed_dim"],
            num_attention_heads=old["num_heads"],
            attention_dropout=old["dropout"],
            enable_bias=old["bias"],
        )
        return (config,), {"is_decoder": old["is_decoder"]}

    def project_back(self, module: Any, merged: torch.Tensor) -> torch.Tensor:
        return module.out_proj(merged)

    def forward(
        self,
        module: Any,
        hidden_states: torch.Tensor,
        key_value_states: None = None,
        past_key_value: Any = None,
        attention_mask: Any = None,
        layer_head_mask: Any = None,
        output_attentions: bool = False,
        **unused: Any,
    ) -> tuple[Any, ...]:
        projected = (
            module.q_proj(hidden_states) * module.scaling,
            module.k_proj(hidden_states),
            module.v_proj(hidden_states),
        )
        q, k, v = (module._shape(x, -1, len(x)) for x in projected)
        k, v = present = attention.append(past_key_value, k, v)
        scores = q @ k.mT
        if attention_mask is not None:
            scores = (scores + attention.cut(attention_mask, k)).clamp(min=torch.finfo(scores.dtype).min)
        weights = scores.softmax(-1, dtype=torch.float32 if scores.dtype == torch.float16 else None).to(scores.dtype)
        if layer_head_mask is not None:
            weights = weights * layer_head_mask.view(1, -1, 1, 1)
        mixed = nn.functional.dropout(weights, module.dropout, module.training) @ v
        return module.out_proj(merge_heads(mixed)), weights if output_attentions else None, present
