"""What migrated code imports: adapters and plain functions for transformers 4.56 or later."""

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
from kvcompat.helpers.calls import old_call
from kvcompat.helpers.classes import OldModel, attention_classes, backend_class, unported
from kvcompat.helpers.configs import OldConfig, ask_for_weights, old_config
from kvcompat.helpers.layers import old_attention, old_hook, old_init, old_layer
from kvcompat.helpers.list_cache import IndexedCache, ListCache
from kvcompat.helpers.masks import additive_mask, decoder_mask, padding_only
from kvcompat.helpers.members import attention_dropout, flash_attention, old_module, replace_rotary
from kvcompat.helpers.models import old_forward, old_inputs, old_update
from kvcompat.helpers.past import cache_key, old_cache, old_past, past_of, set_past, takes_pairs
from kvcompat.helpers.private_methods import neox_attention
from kvcompat.helpers.rotary import RotaryTable, apply_rotary, rope_function, rotary_at, rotary_table
from kvcompat.host.rope import rope_scaling as get_rope_scaling
from kvcompat.host.rope import rope_theta as get_rope_theta
from kvcompat.host.rope import rotary_fraction as get_rotary_pct
from kvcompat.host.rope import set_rope_scaling, set_rope_theta
from kvcompat.ops.attention import merge_heads, split_heads
from kvcompat.ops.masks import expand_mask, make_causal_mask

__all__ = [
    "IndexedCache",
    "ListCache",
    "OldConfig",
    "OldModel",
    "RotaryTable",
    "additive_mask",
    "apply_rotary",
    "as_cache",
    "as_pairs",
    "ask_for_weights",
    "attention_classes",
    "attention_dropout",
    "backend_class",
    "cache_key",
    "crop_cache",
    "decoder_mask",
    "expand_mask",
    "flash_attention",
    "get_rope_scaling",
    "get_rope_theta",
    "get_rotary_pct",
    "keep_all_tokens",
    "make_causal_mask",
    "max_cache_length",
    "merge_heads",
    "neox_attention",
    "new_positions",
    "old_attention",
    "old_cache",
    "old_call",
    "old_config",
    "old_forward",
    "old_hook",
    "old_init",
    "old_inputs",
    "old_layer",
    "old_module",
    "old_past",
    "old_update",
    "padding_only",
    "past_of",
    "read_layer",
    "replace_rotary",
    "rope_function",
    "rotary_at",
    "rotary_table",
    "set_past",
    "set_rope_scaling",
    "set_rope_theta",
    "split_heads",
    "takes_pairs",
    "unported",
    "write_layer",
]
