"""What the host does, where releases differ. Other folders ask here, and `history` explains each entry."""

from kvcompat import history
from kvcompat.host.version import has

# Calling layers and attention.
has_checkpoint_function = has(history.CHECKPOINT_FUNCTION)
has_flash_function = has(history.FLASH_FUNCTION)
lacks_head_mask = has(history.NO_HEAD_MASK)
names_it_cache = has(history.PLAIN_KEYWORD)

# Masks.
has_exact_flash_window = has(history.EXACT_FLASH_WINDOW)
needs_exact_mask = has(history.EXACT_MASK)
mask_sizes_take_length = has(history.MASK_SIZES_TAKE_LENGTH)
unmasks_wrong_rows = has(history.UNMASKS_WRONG_ROWS)

# Rotary embeddings.
resets_dynamic_rope = has(history.DYNAMIC_ROPE_RESETS)
has_rope_parameters = has(history.ROPE_PARAMETERS)

# Caches.
cache_is_module = has(history.CACHE_IS_MODULE)
has_renamed_static_sizes = has(history.RENAMED_STATIC_SIZES)
asks_max_cache_shape = has(history.MAX_CACHE_SHAPE)
signs_max_cache_shape = has(history.SIGNED_MAX_SHAPE)
prefills_layers = has(history.PREFILLED_LAYERS)
iterates_in_triples = has(history.CACHE_TRIPLES)
omits_cache_kwargs = has(history.NO_CACHE_KWARGS)
signs_max_length = has(history.SIGNED_MAX_LENGTH)
crops_relatively = has(history.RELATIVE_CROP)
has_legacy_converters = has(history.LEGACY_CONVERTERS)
copies_given_cache = has(history.COPIES_GIVEN_CACHE)

# `generate`.
omits_leading_bos = has(history.NO_LEADING_BOS)
has_merged_loops = has(history.MERGED_LOOPS)
knows_stop_strings = has(history.STOP_STRINGS)
warper_takes_device = has(history.WARPER_TAKES_DEVICE)
assists_with_a_cache = has(history.ASSISTS_WITH_A_CACHE)
generate_returns_cache = has(history.GENERATE_RETURNS_CACHE)
withholds_generate = has(history.GENERATE_NOT_INHERITED)
gives_every_model_a_cache = has(history.CACHE_FOR_EVERY_MODEL)
downloads_contrastive = has(history.DOWNLOADS_CONTRASTIVE)
downloads_groups = has(history.DOWNLOADS_GROUPS)
refuses_tuples = has(history.REFUSES_TUPLES)
passes_next_sequence_length = has(history.NEXT_SEQUENCE_LENGTH)
looks_up_without_eos = has(history.LOOKUP_WITHOUT_EOS)
preparation_needs_mask = has(history.PREPARATION_NEEDS_MASK)
passes_cache_position = has(history.PASSES_CACHE_POSITION)
passes_num_logits = has(history.PASSES_NUM_LOGITS)
lacks_default_cache = has(history.NO_DEFAULT_CACHE)

# Building and loading.
builds_without_weights = has(history.BUILDS_WITHOUT_WEIGHTS)
checks_backend_in_constructor = has(history.BACKEND_CHECKED_IN_CONSTRUCTOR)
ignores_is_composition = has(history.NO_IS_COMPOSITION)
loads_saved_dtype = has(history.LOADS_SAVED_DTYPE)
loads_on_meta_device = has(history.LOADS_ON_META_DEVICE)
ties_any_head = has(history.TIES_ANY_HEAD)
converts_checkpoints = has(history.CONVERTS_OWN_CHECKPOINTS.first)
