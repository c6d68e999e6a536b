"""OPT."""

import inspect
from typing import Any

import torch
from torch import nn

from kvcompat import history
from kvcompat.bridge.context import current_step
from kvcompat.bridge.detect.usage import Usage
from kvcompat.bridge.families.base import Family
from kvcompat.dating.functions import named
from kvcompat.history.releases import Release
from kvcompat.legacy import attention
from kvcompat.legacy.attributes import Restored
from kvcompat.ops.attention import merge_heads
from kvcompat.patching import journal

_OLD_CONSTRUCTOR = ("embed_dim", "num_heads", "dropout", "is_decoder", "bias")


class OPT(Family):
    name = "opt"
    attention_order = (
        "key_value_states PAST attention_mask layer_head_mask output_attentions position_ids cache_position"
    )
    later_attention_order = "PAST attention_mask layer_head_mask output_attentions cache_position"
    layer_order = "attention_mask layer_head_mask PAST output_attentions use_cache position_ids cache_position"
    decoder_order = (
        "input_ids attention_mask head_mask PAST inputs_embeds use_cache output_attentions output_hidden_states "
        "return_dict position_ids cache_position"
    )
    head_order = decoder_order.replace("use_cache", "labels use_cache")
    keywords = ("attention_mask", "layer_head_mask", "output_attentions")
    pad_position, positions_follow_mask = -1, True
    rotary = None

    def keywords_in(self, release: Release) -> tuple[str, ...]:
        return (*self.keywords, "position_ids") if release >= history.OPT_POSITIONS else self.keywords

    def guess_release(self, usage: Usage) -> Release:
        is_late = "position_ids" in usage.parameters or usage.names & {"_use_sdpa", "_update_causal_mask"}
        return history.OPT_POSITIONS if is_late else super().guess_release(usage)

    def decoder_of(self, model: Any) -> Any:
        return model.base_model.decoder

    def attributes(self) -> dict[str, Any]:
        return {"is_decoder": Restored(lambda _: True), "_shape": attention.shape_heads}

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

    def install(self) -> None:
        if "position_ids" in inspect.signature(self.decoder_class.forward).parameters:
            return

        # This release's decoder cannot be told positions, and takes them from a cache that the bridge withholds.
        def with_positions(original: Any) -> Any:
            def forward(embedding: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
                step = current_step.get()
                if step is None:
                    return original(embedding, *args, **kwargs)
                positions = step.positions.to(embedding.weight.device)
                return nn.Embedding.forward(embedding, positions + embedding.offset)

            return forward

        journal.wrap(self.stock_class("LearnedPositionalEmbedding"), "forward", with_positions)

    def default_positions(self, padding: torch.Tensor | None, stored: int, like: torch.Tensor) -> torch.Tensor:
        if padding is None or padding.dim() != 2:
            return super().default_positions(padding, stored, like)
        padding = nn.functional.pad(padding.long(), (max(stored + like.shape[1] - padding.shape[1], 0), 0), value=1)
        return (padding.cumsum(1) * padding - 1)[:, -like.shape[1] :]

    def project_back(self, module: Any, merged: torch.Tensor) -> torch.Tensor:
        return module.out_proj(merged)

    def extra_arguments(
        self, config: Any, padding: torch.Tensor | None, hidden: torch.Tensor, stored: int, head_mask: Any
    ) -> dict[str, Any]:
        return {"layer_head_mask": head_mask}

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
