"""Falcon. Up to 4.35 its attention folded heads into the batch, and up to 4.34 its mask was boolean."""

from typing import Any

import torch
from torch import nn

from kvcompat import history
from kvcompat.bridge.detect.usage import Usage
from kvcompat.bridge.families.base import Family
from kvcompat.errors import CompatError
from kvcompat.eviction.architecture import Alibi
from kvcompat.history.releases import OLDEST, Release
from kvcompat.host.cache import Pair
from kvcompat.host.modules import backend_of, kept, member_of
from kvcompat.legacy import attention
from kvcompat.legacy.attributes import Changed, Restored
from kvcompat.legacy.calls import old_call
from kvcompat.legacy.rotary import RotaryEmbedding, tables
from kvcompat.ops import masks
from kvcompat.ops.attention import merge_heads
from kvcompat.ops.rotary import rope_of, rotate


def _rotate_pair(
    rotary: Any, query: torch.Tensor, key: torch.Tensor, past_key_values_length: int = 0, position_ids: Any = None
) -> Pair:
    if kept(rotary).get("second_argument", rope_of(rotary).base) != rope_of(rotary).base:
        raise CompatError("FalconRotaryEmbedding took its base second up to 4.35, and third after. Pass it as base=.")
    length = past_key_values_length + query.shape[1]
    if member_of(rotary, "seq_len_cached") is None:
        cos, sin = tables(rotary, query, length)
    else:  # a class from before 4.36, which has its own name for the length
        if length > rotary.seq_len_cached:
            rotary._set_cos_sin_cache(length, query.device, query.dtype)
        cos, sin = (table.flatten(0, -2).to(query) for table in (rotary.cos_cached, rotary.sin_cached))
    if position_ids is None:
        position_ids = torch.arange(past_key_values_length, length, device=query.device)[None]
    cos, sin = cos[position_ids][:, None], sin[position_ids][:, None]
    query, key = (rotate(x.unflatten(0, (len(cos), -1)), cos, sin).flatten(0, 1) for x in (query, key))
    return query, key


def _unrotated(query: torch.Tensor, key: torch.Tensor, *place: Any) -> Pair:
    """`maybe_rotary` under ALiBi."""
    return query, key


class FalconRotaryEmbedding(RotaryEmbedding):
    """Also serves as `maybe_rotary`, which was given queries and keys, and rotated them."""

    def forward(self, *args: Any, **kwargs: Any) -> Pair:
        second = args[1] if len(args) > 1 else kwargs.get("key")
        if isinstance(second, torch.Tensor) and second.is_floating_point():
            return _rotate_pair(self, *args, **kwargs)
        return RotaryEmbedding.forward(self, *args, **kwargs)


def _split_heads(self: Any, fused_qkv: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Queries, keys and values, each [batch, tokens, heads, size]."""
    groups = fused_qkv.unflatten(-1, (self.num_kv_heads, -1, self.head_dim))
    if not (self.new_decoder_architecture or self.multi_query):
        groups = fused_qkv.unflatten(-1, (self.num_heads, 3, self.head_dim))
    query, key, value = groups[..., :-2, :], groups[..., -2:-1, :], groups[..., -1:, :]
    if self.new_decoder_architecture:
        key, value = key.expand_as(query), value.expand_as(query)
    return tuple(x.flatten(2, 3) for x in (query, key, value))


def _merge_heads(self: Any, x: torch.Tensor) -> torch.Tensor:
    return merge_heads(x.unflatten(0, (-1, self.num_heads)))


def _folded(past_key_value: Any) -> tuple[Pair, ...]:
    return tuple((keys.flatten(0, 1), values.flatten(0, 1)) for keys, values in past_key_value)


def _unfolded(past_key_value: Any, batch_size: int) -> tuple[Pair, ...]:
    rows = batch_size, -1
    return tuple((keys.unflatten(0, rows), values.unflatten(0, rows)) for keys, values in past_key_value)


def _prepare_attn_mask(attention_mask: torch.Tensor, input_shape: Any, past_key_values_length: int) -> torch.Tensor:
    future = masks.make_boolean_causal_mask(input_shape, attention_mask.device, past_key_values_length)
    return future | masks.expand_boolean_mask(attention_mask, past_key_values_length)


def _is_pair(slot: Any, dimensions: int) -> bool:
    return (
        isinstance(slot, tuple | list | torch.Tensor) and len(slot) == 2 and getattr(slot[0], "ndim", 0) == dimensions
    )


class Falcon(Family):
    is_described = has_known_layout = has_known_projections = repeats_stored_heads = True
    has_fused_forward = False
    plain_release = history.FALCON_UNFOLDED
    rotary = FalconRotaryEmbedding

    def renews_attention(self, release: Release) -> bool:
        return release >= self.milestones.takes_cache

    def attributes(self) -> dict[str, Any]:
        rotary = attention.layer_rotary(FalconRotaryEmbedding)

        def maybe_rotary(module: Any) -> Any:
            return rotary.compute(module) if module.config.rotary else _unrotated

        return {
            **super().attributes(),
            "rotary_emb": rotary,
            "maybe_rotary": Changed(lambda module, held: held if module.config.rotary else _unrotated, maybe_rotary),
            "_use_sdpa": Restored(lambda module: backend_of(module.config) == "sdpa"),
            "_init_rope": attention.init_rope(FalconRotaryEmbedding),
            "_split_heads": _split_heads,
            "_merge_heads": _merge_heads,
        }

    def other_attributes(self) -> dict[type, dict[str, Any]]:
        converters = {"_convert_to_rw_cache": _folded, "_convert_cache_to_standard_format": _unfolded}
        members: dict[str, Any] = {**converters, "_prepare_attn_mask": _prepare_attn_mask}
        base = self.stock_class("FalconPreTrainedModel")
        return super().other_attributes() | {base: {name: staticmethod(it) for name, it in members.items()}}

    def names(self) -> dict[str, Any]:
        return {"_make_causal_mask": masks.make_boolean_causal_mask, "_expand_mask": masks.expand_boolean_mask}

    def guess_release(self, usage: Usage) -> Release:
        if "_prepare_4d_causal_attention_mask" in usage.names and "_convert_to_rw_cache" in usage.names:
            return history.FALCON_ADDITIVE_MASK
        if usage.names & {"rotary_emb", "_prepare_4d_causal_attention_mask"}:
            return history.FALCON_UNFOLDED
        if "position_ids" not in usage.parameters:
            return OLDEST
        return history.FALCON_ADDITIVE_MASK if usage.takes_any_keyword else history.FALCON_POSITIONS

    def head_counts(self, config: Any) -> tuple[int, int]:
        heads = config.num_attention_heads
        return config.num_kv_heads if config.new_decoder_architecture else 1 if config.multi_query else heads, heads

    def project(self, module: Any, hidden: torch.Tensor) -> tuple[torch.Tensor, ...]:
        groups = module.query_key_value(hidden).unflatten(-1, (self.head_counts(module.config)[0], -1, module.head_dim))
        return tuple(x.flatten(2) for x in groups.tensor_split((-2, -1), 3))

    def project_back(self, module: Any, merged: torch.Tensor) -> torch.Tensor:
        return module.dense(merged)

    def alibi(self, decoder: Any) -> Alibi | None:
        config = decoder.config
        if not config.alibi:
            return None
        two_tokens = torch.ones(1, 2, dtype=torch.long, device="cpu")
        bias = self.modeling.build_alibi_tensor(two_tokens, config.num_attention_heads, torch.float32)
        return Alibi(tuple(bias[..., 1].flatten().tolist()), self.head_size(config) ** -0.5, is_rounded=True)

    def takes_boolean_mask(self, release: Release) -> bool:
        return release < history.FALCON_ADDITIVE_MASK

    def extra_arguments(
        self, config: Any, padding: torch.Tensor | None, hidden: torch.Tensor, stored: int, head_mask: Any
    ) -> dict[str, Any]:
        alibi = None
        if config.alibi:
            if padding is None:
                padding = hidden.new_ones(len(hidden), stored + hidden.shape[1], dtype=torch.long)
            alibi = self.modeling.build_alibi_tensor(padding, config.num_attention_heads, hidden.dtype)
        return {**super().extra_arguments(config, padding, hidden, stored, head_mask), "alibi": alibi}

    def with_bias(self, mask: Any, arguments: dict[str, Any], config: Any) -> Any:
        if (alibi := arguments.get("alibi")) is None or arguments.get("head_mask") is not None:
            return mask
        return masks.with_alibi(mask, alibi, config)

    def to_attention(self, slot: Any, release: Release) -> Any:
        folds = release < history.FALCON_UNFOLDED and _is_pair(slot, 4)
        return tuple(x.flatten(0, 1) for x in slot) if folds else slot

    def from_attention(self, slot: Any, batch: int, release: Release) -> Any:
        folded = release < history.FALCON_UNFOLDED and _is_pair(slot, 3)
        return tuple(x.unflatten(0, (batch, -1)) for x in slot) if folded else slot

    def forward(  # type: ignore[override]
        self,
        module: Any,
        hidden_states: torch.Tensor,
        alibi: Any,
        attention_mask: Any,
        position_ids: Any = None,
        layer_past: Any = None,
        head_mask: Any = None,
        use_cache: bool = False,
        output_attentions: bool = False,
        position_embeddings: Any = None,
        **unused: Any,
    ) -> tuple[Any, ...]:
        call = old_call.get()
        assert call is not None
        release = call.release
        batch, past = len(hidden_states), self.from_attention(layer_past, len(hidden_states), release)
        q, k, v = (x.transpose(1, 2) for x in _split_heads(module, module.query_key_value(hidden_states)))
        if alibi is None and release >= history.FALCON_UNFOLDED:
            cos, sin = position_embeddings or attention.tables_for(module, v, past, position_ids)
            q, k = self.modeling.apply_rotary_pos_emb(q, k, cos, sin, position_ids)
        elif alibi is None:
            positions = () if release < history.FALCON_POSITIONS else (position_ids,)
            turned = module.maybe_rotary(q.flatten(0, 1), k.flatten(0, 1), past[0].shape[2] if past else 0, *positions)
            q, k = (x.unflatten(0, (batch, -1)) for x in turned)
        k, v = present = attention.append(past, k, v)
        mask = attention.cut(attention_mask, k)
        if mask is not None and mask.dtype == torch.bool:
            mask = (mask * -1e9).to(q.dtype)
        if alibi is None and not output_attentions:
            mixed, weights = nn.functional.scaled_dot_product_attention(q, k, v, mask), None
        else:
            scores = q @ k.mT
            if alibi is not None:
                scores = scores.float() + alibi.view(batch, module.num_heads, 1, -1)
            scores = scores * module.inv_norm_factor
            weights = (scores if mask is None else scores + mask).softmax(-1, dtype=hidden_states.dtype)
            if alibi is not None:
                weights = module.attention_dropout(weights) * (1 if head_mask is None else head_mask)
            mixed = weights @ v
        results = module.dense(merge_heads(mixed)), self.to_attention(present, release) if use_cache else None
        return (*results, weights) if output_attentions else results
