"""One rule per file. docs/rules.md shows a before and after for each."""

from kvcompat_migrate.rules import generate_hooks, model_forward, removed_names, todo, unsaved_buffers
from kvcompat_migrate.rules.attention import (
    attention_attributes,
    attention_mask,
    attention_signature,
    cache_position,
    layer_calls,
    layer_idx,
    mask_builders,
    tuple_cache,
)
from kvcompat_migrate.rules.caches import (
    cache_converters,
    cache_crop,
    cache_lengths,
    cache_lists,
    cache_reuse,
    cache_subclass,
    sink_cache,
    tuple_passing,
    tuple_reads,
)
from kvcompat_migrate.rules.rotary import rope_settings, rotary_apply, rotary_calls, rotary_classes

# The order matters: lines added at the top of a forward appear in it, rotary-apply reads what the two rules before it
# decided, and layer-idx must know which classes are left to a person.
RULES = (
    attention_signature.RULE,
    attention_mask.RULE,
    tuple_cache.RULE,
    cache_position.RULE,
    attention_attributes.RULE,
    rotary_calls.RULE,
    rotary_classes.RULE,
    rotary_apply.RULE,
    rope_settings.RULE,
    mask_builders.RULE,
    tuple_reads.RULE,
    tuple_passing.RULE,
    cache_reuse.RULE,
    cache_lengths.RULE,
    cache_lists.RULE,
    cache_converters.RULE,
    cache_crop.RULE,
    cache_subclass.RULE,
    sink_cache.RULE,
    model_forward.RULE,
    generate_hooks.RULE,
    layer_calls.RULE,
    unsaved_buffers.RULE,
    removed_names.RULE,
    todo.RULE,
    layer_idx.RULE,
)
