"""Attributes and keywords that only some releases had. Code that uses one cannot have been written for the others.

A marker with a last release must fail, or be ignored, after it: it dates a whole package as old.
"""

from kvcompat.history.releases import Lifetime

#: `.a` is an attribute, `.a[b]` an item of one, `a=` a keyword, `f(a=` a keyword of `f`, and `a=[]` a class's list.
MARKERS = {
    ".key_cache": Lifetime((4, 36), (4, 55)),
    ".value_cache": Lifetime((4, 36), (4, 55)),
    ".seen_tokens": Lifetime((4, 36), (4, 53)),
    "._seen_tokens": Lifetime((4, 39), (4, 53)),
    ".get_usable_length": Lifetime((4, 36), (4, 53)),
    ".from_legacy_cache": Lifetime((4, 36), (4, 57)),
    ".to_legacy_cache": Lifetime((4, 36), (4, 57)),
    ".from_batch_splits": Lifetime((4, 42), (4, 53)),
    ".get_max_cache_shape": Lifetime((4, 46), (5, 19)),
    "._prepare_decoder_attention_mask": Lifetime(last=(4, 51)),
    "._update_causal_mask": Lifetime((4, 38), (5, 1)),
    "._get_logits_warper": Lifetime(last=(4, 44)),
    "._extract_past_from_model_output": Lifetime(last=(4, 48)),
    "._get_initial_cache_position": Lifetime((4, 41), (5, 3)),
    "._tie_or_clone_weights": Lifetime(last=(4, 57)),
    ".get_head_mask": Lifetime(last=(4, 57)),
    ".get_extended_attention_mask": Lifetime(last=(5, 16)),
    ".invert_attention_mask": Lifetime(last=(5, 16)),
    ".config.rope_theta": Lifetime(last=(4, 57)),
    ".rope_scaling[type]": Lifetime(last=(4, 57)),
    "_tied_weights_keys=[]": Lifetime(last=(4, 57)),
    "past_key_value=": Lifetime(last=(4, 57)),
    "num_logits_to_keep=": Lifetime((4, 40), (4, 51)),
    "standardize_cache_format=": Lifetime(last=(4, 43)),
    "return_legacy_cache=": Lifetime((4, 41), (4, 57)),
    "from_pretrained(load_in_4bit=": Lifetime(last=(4, 57)),
    "from_pretrained(load_in_8bit=": Lifetime(last=(4, 57)),
    "from_pretrained(use_flash_attention_2=": Lifetime((4, 34), (4, 52)),
    "TrainingArguments(evaluation_strategy=": Lifetime(last=(4, 50)),
    ".set_attn_implementation": Lifetime((4, 54)),
    ".get_mask_sizes": Lifetime((4, 53)),
    ".layers[].keys": Lifetime((4, 54)),
    ".layers[].values": Lifetime((4, 54)),
    ".rope_parameters": Lifetime((5, 0)),
    ".all_tied_weights_keys": Lifetime((5, 0)),
    ".get_query_offset": Lifetime((5, 14)),
    ".activate_past_recording": Lifetime((5, 14)),
    "logits_to_keep=": Lifetime((4, 49)),
    "DynamicCache(config=": Lifetime((4, 56)),
    "layer_class_to_replicate=": Lifetime((4, 56)),
    "rope_parameters=": Lifetime((5, 0)),
    "next_sequence_length=": Lifetime((5, 3)),
    "crop(tokens_to_remove=": Lifetime((5, 14)),
    "model(cache=": Lifetime((5, 24)),
}

#: `cache=` is a common keyword. Beside one of these, or in a call of `generate`, the callee is taken for a model.
MODEL_KEYWORDS = frozenset({"input_ids", "inputs_embeds", "attention_mask", "position_ids", "max_new_tokens"})
