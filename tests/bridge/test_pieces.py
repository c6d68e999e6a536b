"""Old code that changes one piece of a stock model, and inputs that old attention is seldom given."""

from pathlib import Path

import pytest
import torch
import transformers
from transformers.models.llama import modeling_llama

import kvcompat
from kvcompat import CompatError
from tests.bridge.models import LAYERS, RELEASE, close, fed, generate, old_code, padded, recompute, tiny, tokens


def since(*release):
    return pytest.mark.skipif(release > RELEASE, reason="the code is for a later release")


def test_a_four_dimensional_mask_reaches_old_attention(shifted):
    ids, flat = tokens(6), torch.tensor([[1, 1, 0, 1, 1, 1]])
    visible = (torch.ones(6, 6).tril() * flat).bool()[None, None]
    for mask in (visible, visible.float(), torch.where(visible, 0, -1e9)):
        close(shifted(ids, attention_mask=mask).logits, tiny()(ids, attention_mask=flat).logits)
    with pytest.raises(CompatError, match="covers 5 tokens"):
        shifted(ids, attention_mask=visible[..., :5])


@since(4, 47)
def test_falcon_with_alibi(installed):
    model, ids = old_code("cache_position").convert(tiny("falcon", "sdpa", alibi=True)), padded()
    kvcompat.uninstall()
    wanted = tiny("falcon", "sdpa", alibi=True)(ids, attention_mask=(ids != 0).long()).logits
    close(kvcompat.patch(model)(ids, attention_mask=(ids != 0).long()).logits[ids != 0], wanted[ids != 0])
    assert fed(model) == [10]


@since(4, 56)
def test_a_cache_with_sliding_layers_keeps_all_for_code_that_predates_them(installed):
    model = old_code("cache_position").convert(tiny("mistral", sliding_window=4))
    cache = transformers.DynamicCache(config=model.config)
    assert generate(model, tokens(8), past_key_values=cache).equal(generate(model, tokens(8)))
    assert [keys.shape[2] for keys in cache.key_cache] == [13] * LAYERS


@since(4, 53)
def test_a_replaced_create_causal_mask_serves_old_attention(installed, monkeypatch):
    model, ids, flat = (
        old_code("interface").convert(tiny(backend="eager")),
        tokens(6),
        torch.tensor([[1, 0, 1, 1, 1, 1]]),
    )
    wanted, stock = model(ids, attention_mask=flat).logits, modeling_llama.create_causal_mask

    def without_second_token(**kwargs):
        return stock(**{**kwargs, "attention_mask": flat})

    monkeypatch.setattr(modeling_llama, "create_causal_mask", without_second_token)
    close(model(ids).logits, wanted)


@since(4, 44)
def test_a_replaced_update_gets_its_cache_kwargs(installed, monkeypatch):
    stock, slots = transformers.DynamicCache.update, []

    def update(self, key_states, value_states, layer_idx, cache_kwargs=None):
        slots.extend(cache_kwargs["cache_position"].tolist() if layer_idx == 0 else ())
        return stock(self, key_states, value_states, layer_idx)

    wanted = recompute(tiny(), tokens(4), 3)
    monkeypatch.setattr(transformers.DynamicCache, "update", update)
    assert generate(kvcompat.patch(tiny()), tokens(4), 3).equal(wanted)
    assert slots == list(range(6))


@pytest.mark.parametrize("in_place", [False, True])
def test_rotary_frequencies_that_are_set_on_each_layer(in_place):
    kvcompat.install(written_for="4.40")
    model, other = tiny(), tiny(rope_theta=50.0)
    model(tokens(2))
    for layer, source in zip(model.model.layers, other.model.layers, strict=True):
        rotary, frequencies = layer.self_attn.rotary_emb, source.self_attn.rotary_emb.inv_freq
        if in_place:
            rotary.inv_freq.copy_(frequencies)
        else:
            rotary.inv_freq = frequencies
        if RELEASE < (4, 38):
            rotary._set_cos_sin_cache(64, "cpu", torch.float32)
    close(model(tokens(9)).logits, other(tokens(9)).logits)


@since(4, 44)
def test_a_subclass_with_its_own_crop(installed):
    class Cropping(transformers.DynamicCache):
        def crop(self, max_length):
            self.key_cache = [keys[:, :, :max_length] for keys in self.key_cache]
            self.value_cache = [values[:, :, :max_length] for values in self.value_cache]

    model, cache, ids = kvcompat.patch(tiny()), Cropping(), tokens(9)
    model(ids, past_key_values=cache)
    close(model(ids[:, 5:], past_key_values=kvcompat.crop(cache, 5)).logits, tiny()(ids).logits[:, 5:])
    cache.crop(0)
    assert cache.get_seq_length() == 0


def test_explain_names_a_models_own_code(installed):
    own = old_code("own_model", Path(__file__).parents[1] / "generation")
    report = kvcompat.explain(own.OwnModel(own.OwnConfig()))
    assert "forward: OwnModel.forward" in report
    assert "generate: OwnModel.prepare_inputs_for_generation" in report
