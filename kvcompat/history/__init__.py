"""Which release of transformers changed what. No other module names a release.

A pair is the first release with the change, and a `Period` the releases that had something for a while. What each model
family did in its own time is in `families`, the names that can no longer be imported are in `names`, and what a
release did when a program did not say is in `defaults`.
"""

from kvcompat.history.releases import Period, Release

# Calling layers and attention.
PADDING_MASK = (4, 34)  # layers pass it to attention
CHECKPOINT_FUNCTION = (4, 35)
CACHE_POSITION = (4, 38)
FLASH_FUNCTION = (4, 43)  # `_flash_attention_forward` is no longer a method
PASSES_KEYWORDS = (4, 47)  # from the model's call down to attention
TRANSPOSED_ATTENTION = (4, 48)  # the methods that attend return [batch, tokens, heads, size]
NO_WEIGHTS_UNDER_SDPA = (4, 53)  # `output_attentions` no longer falls back on eager attention
PLURAL_KEYWORD = (4, 56)  # attention takes `past_key_values`
NO_HEAD_MASK = (5, 0)
NO_CACHE_POSITION = (5, 4)
PLAIN_KEYWORD = (5, 24)  # everything takes `cache`
BACKEND_CLASSES = Period((4, 36), (4, 48))  # a model is built from Sdpa and Flash subclasses by default

# Masks.
SQUARE_MASK = (4, 38)  # in this release alone
CAUSAL_MASK_FOR_ALL = (4, 44)  # eager GPT-NeoX is given it too
WINDOW_UNDER_SDPA = (4, 40)  # the mask for it had none
ADDITIVE_4D_MASK = (4, 41)  # a caller's 4-D mask held 1 for a key that is seen, and 0
FLASH_PACKS = (4, 44)  # flash attention takes positions that start again for another sequence
EXACT_FLASH_WINDOW = (4, 56)  # flash attention saw one token more
EXACT_MASK = (5, 2)  # eager attention no longer cuts it to the keys
INPUTS_EMBEDS_IN_MASKS = (5, 2)
MASK_SIZES_TAKE_LENGTH = (5, 4)
NO_CACHE_POSITION_IN_MASKS = (5, 9)
UNMASKS_WRONG_ROWS = Period((4, 36), (4, 39))  # under sdpa, with left padding and a cache
WIDER_WINDOW = Period((4, 41), (4, 42))  # by one token

# Rotary embeddings.
FLAT_TABLES = (4, 35)  # 2-D, where they were 4-D
TABLES_FROM_POSITIONS = (4, 38)  # and so from frequencies that `model.half()` has rounded
DYNAMIC_ROPE_RESETS = (4, 43)  # on a short sequence
ROPE_FUNCTIONS = (4, 43)  # with which came the `LATER_SCALINGS`
LATER_SCALINGS = "llama3", "yarn", "longrope"
ROPE_PARAMETERS = (5, 0)
NO_POSITION_IDS_IN_APPLY = (5, 0)

# Caches.
CACHE_CLASSES = (4, 36)
CACHE_IS_MODULE = (4, 44)  # for five releases
RENAMED_STATIC_SIZES = (4, 45)
MAX_CACHE_SHAPE = (4, 46)  # a subclass's `get_max_length` is no longer asked
SIGNED_MAX_SHAPE = (4, 54)  # -1 for no limit
PREFILLED_LAYERS = (4, 56)  # an empty cache has a length, and its layers may slide
STATIC_SLIDES_BY_MANY = (4, 56)  # a full static window took one token at a time
CACHE_TRIPLES = (5, 0)
NO_CACHE_KWARGS = (5, 4)
SIGNED_MAX_LENGTH = (5, 13)  # `get_max_length` is back, with -1 for no limit
RELATIVE_CROP = (5, 14)  # and `crop(0)` does nothing
NO_MAX_CACHE_SHAPE = (5, 20)
SINK_CACHE = Period(CACHE_CLASSES, (4, 53))
LEGACY_CONVERTERS = Period(CACHE_CLASSES, (5, 0))  # `from_legacy_cache` and `to_legacy_cache`
COPIES_GIVEN_CACHE = Period((4, 38), (4, 41))  # a model works on a copy of a DynamicCache, and returns tuples

# `generate`.
FEEDS_ALL_NEW_TOKENS = (4, 35)  # with a cache, it had fed only the last
PLACEHOLDER_LAYERS = Period((4, 45), (4, 46))  # its cache may begin with an empty list for each layer
NO_LEADING_BOS = (4, 38)  # in what is generated from embeddings alone
PRIVATE_LOOPS = (4, 39)  # `_greedy_search` for `greedy_search`
MERGED_LOOPS = (4, 41)  # `_sample` and `_beam_search` do it all
STOP_STRINGS = (4, 41)
WARPER_TAKES_DEVICE = (4, 42)
STARTS_WITH_A_CACHE = (4, 42)
UNTRIMMED_MASK = (4, 43)  # the stock hook no longer cuts it to what the cache can hold
PASSES_ALL_KEYWORDS = (4, 46)  # the stock hook does, where each family's had picked some
ASSISTS_WITH_A_CACHE = (4, 47)  # an assistant's drafts are taken back from a Cache that `generate` made
GENERATE_RETURNS_CACHE = (4, 49)  # where it had returned tuples
GENERATE_NOT_INHERITED = (4, 50)
MODEL_FILLS_GIVEN_CONFIG = (4, 50)
CACHE_FOR_EVERY_MODEL = (4, 54)
DOWNLOADS_CONTRASTIVE = (4, 56)  # that search is fetched from the hub
DOWNLOADS_GROUPS = (4, 57)  # and so are grouped beams
REFUSES_TUPLES = (5, 0)
NEXT_SEQUENCE_LENGTH = (5, 3)
LOOKUP_WITHOUT_EOS = (5, 13)  # prompt lookup no longer fails on it
PREPARATION_NEEDS_MASK = Period((4, 38), (4, 39))
PASSES_CACHE_POSITION = Period(CACHE_POSITION, NO_CACHE_POSITION)
PASSES_NUM_LOGITS = Period((4, 45), (4, 49))
NO_DEFAULT_CACHE = Period((5, 0), (5, 1))  # although the hooks expect one

# Building and loading.
BUILDS_SAVED_DTYPE = (4, 49)  # `from_config`
BUILDS_WITHOUT_WEIGHTS = (4, 51)
NO_IS_COMPOSITION = (4, 52)  # it is `has_no_defaults_at_init`
AUTO_DOCSTRING_MODULE = (4, 54)  # it was `args_doc`
BACKEND_CHECKED_IN_CONSTRUCTOR = (4, 54)
DTYPE_KEYWORD = (4, 56)  # it was `torch_dtype`
LOADS_SAVED_DTYPE = (5, 0)
LOADS_ON_META_DEVICE = (5, 0)  # which leaves unsaved buffers uninitialised
VERSION_FIVE = (5, 0)  # configs and models are written anew, and much that was deprecated goes
TIES_ANY_HEAD = Period((4, 54), (5, 0))  # any `lm_head` is the output embedding, and is tied by default
CONVERTS_OWN_CHECKPOINTS = Period((5, 0), (5, 15))  # by `model_type`, even for a class that is not transformers' own
HOLDS_HUB_BACK = Period((4, 34), (4, 35))  # huggingface_hub, to below 0.18

# Changes to one family.
BIGCODE_UNPACKED = (4, 54)  # a slot was one tensor, and its mask boolean
BIOGPT_IGNORES_PADDING = (5, 4)  # in the positions of a bare forward
BLOOM_UNFOLDED = (4, 44)  # keys were [batch * heads, dim, tokens], and values [batch * heads, tokens, dim]
FALCON_POSITIONS = (4, 34)
FALCON_ADDITIVE_MASK = (4, 35)
FALCON_UNFOLDED = (4, 36)
MISTRAL_FIRST_WINDOW = Period((4, 34), (4, 35))
NEOX_CASTS_TABLES = Period(FLAT_TABLES, (4, 37))
ONE_ROPE_BASE = ("olmo3",)  # `rope_theta` was for its sliding layers too
OPT_POSITIONS = (4, 46)

#: The first release that migrated code and `kvcompat.helpers` run on.
OLDEST_TARGET = (4, 56)

#: The names that a cache has been passed under, newest first.
CACHE_KEYWORDS = ("cache", "past_key_values", "past_key_value", "layer_past")

#: The names that `PLAIN_KEYWORD` replaced in every model, and that transformers accepts for a while after it.
CACHE_ALIASES = ("past_key_values", "cache_params")


def cache_keyword(release: Release) -> str:
    """The name under which a model and the hooks of `generate` get the cache."""
    return "cache" if release >= PLAIN_KEYWORD else "past_key_values"
