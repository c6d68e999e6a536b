"""What migrated code imports: plain functions for transformers 4.56 or later. They patch nothing."""

from kvcompat.helpers.cache import (
    as_cache,
    as_pairs,
    crop_cache,
    keep_all_tokens,
    max_cache_length,
    new_positions,
    read_layer,
    write_layer,
)
from kvcompat.helpers.masks import additive_mask, decoder_mask, padding_only
from kvcompat.helpers.neox import neox_attention
from kvcompat.helpers.rotary import RotaryTable, rotary_at, rotary_table
from kvcompat.host.rope import rope_scaling as get_rope_scaling
from kvcompat.host.rope import rope_theta as get_rope_theta
from kvcompat.host.rope import rotary_fraction as get_rotary_pct
from kvcompat.host.rope import set_rope_scaling, set_rope_theta
from kvcompat.ops.attention import merge_heads, split_heads
from kvcompat.ops.masks import expand_mask, make_causal_mask

__all__ = [
    "RotaryTable",
    "additive_mask",
    "as_cache",
    "as_pairs",
    "crop_cache",
    "decoder_mask",
    "expand_mask",
    "get_rope_scaling",
    "get_rope_theta",
    "get_rotary_pct",
    "keep_all_tokens",
    "make_causal_mask",
    "max_cache_length",
    "merge_heads",
    "neox_attention",
    "new_positions",
    "padding_only",
    "read_layer",
    "rotary_at",
    "rotary_table",
    "set_rope_scaling",
    "set_rope_theta",
    "split_heads",
    "write_layer",
]
