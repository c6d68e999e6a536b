"""Old code that replaces one function, table or method of a stock model."""

import importlib.util
import sys
from types import MethodType

import pytest
import torch
import transformers
from transformers.models.llama import modeling_llama

import kvcompat
from tests.support.models import (
    FIXTURES,
    RELEASE,
    close,
    fed,
    generate,
    old_code,
    recompute,
    tiny,
    tokens,
)


def since(*release):
    return pytest.mark.skipif(release > RELEASE, reason="the code is for a later release")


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
    own = old_code("own_model")
    report = kvcompat.explain(own.OwnModel(own.OwnConfig()))
    assert "forward: OwnModel.forward" in report
    assert "generate: OwnModel.prepare_inputs_for_generation" in report


def tuple_attention(family):
    """Attention from the end of the family's tuple convention, which leaves its work to the stock helpers."""

    def gpt2(self, hidden_states, layer_past=None, attention_mask=None, head_mask=None, use_cache=False, **kwargs):
        q, k, v = (x.unflatten(-1, (4, -1)).transpose(1, 2) for x in self.c_attn(hidden_states).chunk(3, -1))
        if layer_past is not None:
            k, v = torch.cat((layer_past[0], k), 2), torch.cat((layer_past[1], v), 2)
        mixed, _ = transformers.models.gpt2.modeling_gpt2.eager_attention_forward(self, q, k, v, None)
        return self.c_proj(mixed.flatten(2)), (k, v)

    def gpt_neox(self, hidden_states, attention_mask, position_ids, layer_past=None, use_cache=False, **kwargs):
        q, k, v, present = self._attn_projections_and_rope(hidden_states, position_ids, layer_past, use_cache)
        return self.dense(self._attn(q, k, v, attention_mask)[0].transpose(1, 2).flatten(2)), present

    return {"gpt2": gpt2, "gpt_neox": gpt_neox}[family]


@pytest.mark.parametrize(
    ("family", "written_for"),
    [pytest.param("gpt2", "4.48", marks=since(4, 48)), pytest.param("gpt_neox", "4.44", marks=since(4, 44))],
)
def test_stock_helpers_answer_as_on_the_codes_own_release(family, written_for):
    wanted = recompute(tiny(family, "eager"), tokens(7))
    model = kvcompat.patch(tiny(family, "eager"), written_for)
    for module in model.modules():
        if type(module).__name__.endswith("Attention"):
            module.forward = MethodType(tuple_attention(family), module)
    assert generate(model, tokens(7)).equal(wanted)
    assert "tuple convention" in kvcompat.explain(model)


def test_a_head_that_takes_no_positions(installed):
    model, stock = tiny("falcon"), tiny("falcon")

    def forward(
        input_ids,
        past_key_values=None,
        attention_mask=None,
        use_cache=None,
        inputs_embeds=None,
        return_dict=None,
        output_attentions=None,
        output_hidden_states=None,
    ):
        return stock(input_ids, past_key_values=past_key_values, attention_mask=attention_mask, use_cache=use_cache)

    model.forward = forward
    kvcompat.patch(stock, "4.33")
    assert generate(kvcompat.patch(model), tokens(7)).equal(recompute(tiny("falcon"), tokens(7)))


def test_old_code_in_a_package_that_is_named_like_one_of_pythons(installed, monkeypatch):
    spec = importlib.util.spec_from_file_location("code.shift", FIXTURES / "position_shift.py")
    monkeypatch.setitem(sys.modules, spec.name, module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    model = module.convert(tiny())
    assert generate(model, tokens(5), 3).equal(recompute(tiny(), tokens(5), 3))
    assert fed(model) == [5, 1, 1]
