"""Families that only the host's registry, or their own projections, let the caches serve."""

import importlib.util

import pytest
import torch
import transformers

import kvcompat
from kvcompat import CompatError, H2OCache, SinkCache
from kvcompat.host.attention import MASK_FUNCTIONS
from tests.support.eviction import CALLS, feed, on_what_is_kept, seeded
from tests.support.models import RELEASE, close, count_inputs, generate, padded, tokens

IDS = tokens(sum(CALLS))
SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4, "max_position_embeddings": 64}
GROUPED = {**SIZES, "num_key_value_heads": 2, "head_dim": 8}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}
MIXED = {**GROUPED, "sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 6, "v_head_dim": 12}

#: Each with the first release on which it uses the registry as it does here.
ROTARY = {
    "qwen3": ((4, 53), GROUPED),
    "mixtral": ((4, 48), GROUPED | EXPERTS),
    "cohere": ((4, 48), SIZES),  # neighbours turn together
    "glm": ((4, 48), GROUPED),  # and only half of them
    "deepseek_v3": ((4, 53), {**SIZES, **LATENT, "num_key_value_heads": 4, "first_k_dense_replace": 2}),
    "hunyuan_v1_dense": ((4, 57), GROUPED),  # its norm follows the rotation
    "gptj": ((5, 27), {"n_embd": 32, "n_head": 4, "rotary_dim": 4, "n_positions": 64}),
    "gpt_neox_japanese": ((4, 33), {**SIZES, "intermediate_multiple_size": 1}),
    "smollm3": ((4, 53), {**GROUPED, "no_rope_layers": [1, 0]}),
    "gemma2": ((4, 53), {**MIXED, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 3}),
    "gemma3_text": ((4, 53), MIXED),  # each kind of layer has its own frequencies
    "gpt_oss": ((4, 55), MIXED | EXPERTS),
}
ALIBI = {
    "bloom": ((4, 33), {"hidden_size": 48, "n_head": 6}),
    "mpt": ((4, 33), {"d_model": 48, "n_heads": 8, "max_seq_len": 64}),
}


def served(table):
    return pytest.mark.parametrize("family", [name for name, (first, _) in table.items() if first <= RELEASE])


def build(family, **changes):
    return seeded(family, **{"num_hidden_layers": 2, **(ROTARY | ALIBI)[family][1], **changes})


def with_one_live_layer(model, alive):
    """Its keys then depend on their own token alone, so that recomputing is exact."""
    for name, weight in model.named_parameters():
        if f".{1 - alive}." in name and "att" in name and "norm" not in name:
            weight.zero_()
    return model


@served(ROTARY | ALIBI)
def test_equals_the_stock_model_until_it_evicts(family):
    model = build(family)
    wanted = model(IDS, use_cache=False).logits
    fed = count_inputs(kvcompat.patch(model))
    for cache in [H2OCache(20, 20)] + ([H2OCache(20, 20, True), SinkCache(40, 2)] if family in ROTARY else []):
        close(feed(model, cache, IDS, CALLS), wanted)
    assert fed[: len(CALLS)] == list(CALLS)


@served(ROTARY)
@pytest.mark.parametrize("alive", [0, 1])
def test_moved_keys_equal_recomputing_on_what_is_kept(family, alive):
    model = with_one_live_layer(build(family), alive)
    with_sinks, without = on_what_is_kept(model, IDS), on_what_is_kept(model, IDS[:, :14], sinks=0)
    close(feed(kvcompat.patch(model), SinkCache(8, 2), IDS, CALLS), with_sinks)
    close(feed(model, H2OCache(0, 7, rolling=True), IDS[:, :14]), without)


@served(ALIBI)
def test_alibi_follows_the_distance_of_what_is_kept(family):
    model = with_one_live_layer(build(family), 0)
    close(feed(kvcompat.patch(model), H2OCache(0, 7), IDS), on_what_is_kept(model, IDS, sinks=0))


needs_masks = pytest.mark.skipif(MASK_FUNCTIONS is None, reason="the host has no registry of masks")
MISFITS = {
    "llama4_text": (
        {**GROUPED, **EXPERTS, "intermediate_size_mlp": 32, "attention_chunk_size": 16},
        "neither causal nor a sliding window",
    ),
    "lfm2": ({**GROUPED, "layer_types": ["conv", "full_attention"]}, "more of the earlier tokens"),
    "doge": ({**SIZES, "num_key_value_heads": 2}, "a mask that says more than order"),
}


@needs_masks
@pytest.mark.parametrize("family", [it for it in MISFITS if importlib.util.find_spec(f"transformers.models.{it}")])
def test_a_model_that_does_more_is_refused(family):
    settings, reason = MISFITS[family]
    model, cache = kvcompat.patch(seeded(family, num_hidden_layers=2, **settings)), H2OCache(3, 4)
    with pytest.raises(CompatError, match=reason):
        model(IDS, past_key_values=cache)
    assert cache.seen == 0


@needs_masks
def test_a_model_is_examined_again_when_it_has_changed():
    model = kvcompat.patch(build("gemma3_text"))
    feed(model, H2OCache(20, 20), IDS[:, :3], 3)
    model.config.sliding_window = 3
    close(feed(model, H2OCache(20, 20), IDS, CALLS), model(IDS, use_cache=False).logits)


@needs_masks
def test_a_text_in_a_model_that_also_takes_images():
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    text = {**MIXED, "num_hidden_layers": 2, "vocab_size": 61}
    config = transformers.Gemma3Config(
        text_config=text, vision_config={**vision, "image_size": 8, "patch_size": 4}, mm_tokens_per_image=4
    )
    torch.manual_seed(0)
    model, ids = transformers.Gemma3ForConditionalGeneration(config).eval(), padded()
    options = {"token_type_ids": torch.zeros_like(ids), "output_logits": True, "return_dict_in_generate": True}
    wanted = generate(model, ids, use_cache=False, **options).logits
    for cache in (H2OCache(20, 20), SinkCache(40, 2)):
        close(generate(kvcompat.patch(model), ids, past_key_values=cache, **options).logits, wanted)
    with pytest.raises(CompatError, match="text with images"):
        model(ids, token_type_ids=torch.ones_like(ids), past_key_values=H2OCache(3, 4))
