"""What the codemod and the helpers that its output imports have to agree on."""

from kvcompat.history.releases import Release

# When Llama changed. A migrated file names one release, which the helpers compare with these.
ANGLES_FROM_MODEL = (4, 43)  # attention is given `position_embeddings`
LAYER_PAST_IS_CACHE = (4, 45)  # in the families that use that keyword
GENERIC_PREPARATION = (4, 46)  # `prepare_inputs_for_generation` is the mixin's, and Trainer passes loss keywords
NO_PAIRS = (4, 48)  # models return a Cache, and attention two values
MASK_FUNCTIONS = (4, 53)  # which hide the keys that a padding mask does not cover
BARE_LAYERS = (4, 54)

#: The families whose models returned tuples for longer than Llama's, by the first release that returned a Cache.
LATE_CACHES: dict[Release, str] = {
    (4, 49): "gpt_neox",
    (4, 54): "bloom codegen dbrx falcon gpt_neo gpt_neox_japanese gptj granitemoe jetmoe mt5 olmoe opt persimmon "
    "phimoe qwen2_moe stablelm t5 whisper",
    (4, 56): "bart biogpt gpt2 gpt_bigcode marian mbart mpt xglm",
}

#: The members that `helpers.old_module` puts back, beside an attention's plain sizes.
RESTORED_MEMBERS = frozenset(
    {
        *("rotary_emb", "_init_rope", "_shape", "norm_factor", "is_sliding"),
        *("_flash_attention_forward", "_flash_attn_uses_top_left_mask", "rotary_ndims", "attention_type"),
        *("_prepare_decoder_attention_mask", "_update_causal_mask", "_use_sdpa", "_use_flash_attention_2"),
        *("get_head_mask", "get_extended_attention_mask", "invert_attention_mask"),
        *("_extract_past_from_model_output", "_get_initial_cache_position"),
    }
)

#: The private methods that it puts back for some families alone.
_OF_GPT = ("_attn", "_split_heads", "_merge_heads")
RESTORED_METHODS = {
    **dict.fromkeys(("gpt2", "gpt_neox", "gpt_neox_japanese"), _OF_GPT),
    "codegen": (*_OF_GPT, "embed_positions"),
    "gptj": (*_OF_GPT, "embed_positions", "_get_embed_positions"),
}

#: The settings that attention used to copy from its config, and their names there.
COPIED_SETTINGS = {
    "num_heads": "num_attention_heads",
    "num_attention_heads": "num_attention_heads",
    "num_key_value_heads": "num_key_value_heads",
    "hidden_size": "hidden_size",
    "max_position_embeddings": "max_position_embeddings",
    "original_max_position_embeddings": "original_max_position_embeddings",
    "attention_dropout": "attention_dropout",
    "pretraining_tp": "pretraining_tp",
    "rope_theta": "rope_theta",
    "rope_scaling": "rope_scaling",
    "partial_rotary_factor": "partial_rotary_factor",
}

ROPE_SETTINGS = frozenset({"rope_theta", "rope_scaling", "rotary_pct", "rotary_emb_base", "partial_rotary_factor"})
