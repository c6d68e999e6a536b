"""However old code attaches itself, it runs."""

import functools
import types

import pytest
import torch
from torch import nn
from transformers.models.llama import modeling_llama

import kvcompat
from tests.support.models import RELEASE, close, config_for, fed, generate, old_code, padded, recompute, tiny, tokens
from tests.support.recorded import EXPECTED, check

STEPS = [10, 1, 1, 1, 1, 1]


def attentions(model):
    return [layer.self_attn for layer in model.model.layers]


def bound(model, forward, monkeypatch):
    for module in attentions(model):
        module.forward = types.MethodType(forward, module)


def partial(model, forward, monkeypatch):
    for module in attentions(model):
        module.forward = functools.partial(forward, module)


def class_attribute(model, forward, monkeypatch):
    monkeypatch.setattr(modeling_llama.LlamaAttention, "forward", forward)


def class_swap(model, forward, monkeypatch):
    for module in attentions(model):
        module.__class__ = type("Mine", (modeling_llama.LlamaAttention,), {"forward": forward})


def subclass(model, forward, monkeypatch):
    mine = type("Mine", (modeling_llama.LlamaAttention,), {"forward": forward})
    for layer in model.model.layers:
        weights, layer.self_attn = layer.self_attn.state_dict(), mine(model.config)
        layer.self_attn.load_state_dict(weights)


def by_class_name(model, forward, monkeypatch):
    for module in model.modules():
        if module.__class__.__name__ == "LlamaAttention" and "LlamaAttention" in type(module).__name__:
            module.forward = forward.__get__(module)


def decorated(model, forward, monkeypatch):
    @functools.wraps(modeling_llama.LlamaAttention.forward)
    def timed(*args, **kwargs):
        return forward(*args, **kwargs)

    bound(model, torch.no_grad()(timed), monkeypatch)


def inside_a_wrapper_module(model, forward, monkeypatch):
    class Wrapper(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, *args, **kwargs):
            return self.inner(*args, **kwargs)

    bound(model, forward, monkeypatch)
    for layer in model.model.layers:
        layer.self_attn = Wrapper(layer.self_attn)


WAYS = bound, partial, class_attribute, class_swap, subclass, by_class_name, decorated, inside_a_wrapper_module


@pytest.mark.parametrize("patch_first", [True, False])
@pytest.mark.parametrize("attach", WAYS)
def test_ways_to_attach(attach, patch_first, installed):
    model = tiny()
    if patch_first:
        generate(kvcompat.patch(model), tokens(3), 3)
    with pytest.MonkeyPatch.context() as monkeypatch:
        attach(model, old_code("position_shift").llama_forward, monkeypatch)
        check(model if patch_first else kvcompat.patch(model), "shift-caller_evicts")


@pytest.mark.parametrize(("fixture", "case"), [("position_shift", "shift"), ("after_stock", "after_stock")])
def test_patch_alone_after_import_and_conversion(fixture, case):
    check(kvcompat.patch(old_code(fixture).convert(tiny())), f"{case}-left_padded")


def test_helper_imported_before_install_is_brought_up_to_date():
    stale = modeling_llama.apply_rotary_pos_emb

    def forward(self, hidden_states, attention_mask, position_ids, past_key_value, output_attentions, use_cache):
        projections = self.q_proj, self.k_proj, self.v_proj
        q, k, v = (project(hidden_states).unflatten(-1, (-1, self.head_dim)).transpose(1, 2) for project in projections)
        q, k = stale(q, k, *self.rotary_emb(v, seq_len=64), position_ids)
        if past_key_value is not None:
            k, v = torch.cat([past_key_value[0], k], 2), torch.cat([past_key_value[1], v], 2)
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, attention_mask, enable_gqa=True)
        return self.o_proj(mixed.transpose(1, 2).flatten(2)), None, (k, v)

    model, wanted = tiny(), recompute(tiny(), tokens(10))
    bound(model, forward, None)
    assert torch.equal(generate(kvcompat.patch(model), tokens(10)), wanted)


def test_class_put_under_the_stock_name(installed, tmp_path):
    tiny().save_pretrained(tmp_path)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(modeling_llama, "LlamaAttention", old_code("heavy_hitter").HeavyHitterAttention)
        model = modeling_llama.LlamaForCausalLM.from_pretrained(tmp_path)
    check(model, "heavy_hitter-left_padded")


def test_model_subclass_loads_with_its_computed_buffers(installed, tmp_path):
    tiny().save_pretrained(tmp_path)
    check(old_code("heavy_hitter").HeavyHitterLlama.from_pretrained(tmp_path), "heavy_hitter-left_padded")


def test_subclass_that_calls_super_by_position(installed):
    fade = old_code("after_stock").fade

    class Fading(modeling_llama.LlamaAttention):
        def forward(self, hidden_states, attention_mask, position_ids, past_key_value, output_attentions, use_cache):
            self.fed.append(hidden_states.shape[1])
            *rest, present = super().forward(hidden_states, attention_mask, position_ids, past_key_value, False, True)
            return *rest, fade(present)

    model = tiny()
    for module in attentions(model):
        module.__class__, module.fed = Fading, []
    check(model, "after_stock-left_padded")


def test_own_rotary_on_stock_attention(installed):
    model = tiny()
    for module in attentions(model):
        module.rotary_emb = modeling_llama.LlamaLinearScalingRotaryEmbedding(8, 64, base=500.0, scaling_factor=2.0)
    out = generate(model, padded(), return_dict_in_generate=True, output_scores=True)
    close(torch.stack(out.scores).amax(-1).flatten(), torch.tensor(EXPECTED["shift_linear-left_padded"]["numbers"]))


def test_own_mask_method_on_stock_attention(installed):
    def everything_visible(self, attention_mask, input_shape, inputs_embeds, past_key_values_length):
        return inputs_embeds.new_zeros(input_shape[0], 1, input_shape[1], attention_mask.shape[1])

    model = tiny()
    model.model._prepare_decoder_attention_mask = everything_visible.__get__(model.model)
    assert (model(tokens(4), output_attentions=True).attentions[0] > 0).all()


def test_own_causal_mask_function_in_the_modeling_module(installed):
    def nothing_hidden(shape, dtype, device, past_key_values_length=0):
        return torch.zeros(shape[0], 1, shape[1], shape[1] + past_key_values_length)

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(modeling_llama, "_make_causal_mask", nothing_hidden)
        assert (tiny()(tokens(4), output_attentions=True).attentions[0] > 0).all()


def test_own_apply_rotary_pos_emb_in_the_modeling_module(installed):
    stock, wanted = modeling_llama.apply_rotary_pos_emb, tiny()(tokens(4), position_ids=torch.zeros(1, 4).long()).logits

    def at_the_start(q, k, cos, sin, position_ids):
        return stock(q, k, cos, sin, position_ids * 0)

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", at_the_start)
        close(tiny()(tokens(4)).logits, wanted)


def test_old_prepare_inputs_for_generation(heavy):
    def prepare(self, input_ids, past_key_values=None, attention_mask=None, **kwargs):
        positions = kwargs.get("position_ids")
        if positions is None:
            positions = (attention_mask.cumsum(-1) - 1).masked_fill(attention_mask == 0, 1)
        if past_key_values:
            input_ids, positions = input_ids[:, -1:], positions[:, -1:]
        inputs = {"input_ids": input_ids, "position_ids": positions, "attention_mask": attention_mask}
        return {**inputs, "past_key_values": past_key_values}

    heavy.prepare_inputs_for_generation = prepare.__get__(heavy)
    check(heavy, "heavy_hitter-left_padded")
    fed(heavy).clear()
    check(heavy, "heavy_hitter-greedy")


def test_old_code_taken_off_again(shifted):
    generate(shifted, tokens(4))
    for module in attentions(shifted):
        del module.forward
    assert torch.equal(generate(shifted, padded()), generate(tiny(), padded()))
    assert len(fed(shifted)) == 6


@pytest.mark.skipif((4, 39) <= RELEASE < (5, 3), reason="these releases' own method insists on cache_position")
def test_hand_written_loop_on_prepare_inputs_for_generation(shifted):
    ids, past = padded(), None
    for _ in range(6):
        mask = torch.cat([padded() != 0, torch.ones_like(ids[:, 10:])], dim=1)
        out = shifted(**shifted.prepare_inputs_for_generation(ids, past_key_values=past, attention_mask=mask))
        ids, past = torch.cat([ids, out.logits[:, -1:].argmax(-1)], dim=1), out.past_key_values
    assert (ids.tolist(), fed(shifted)) == (EXPECTED["shift-left_padded"]["tokens"], STEPS)


def test_hooks_on_old_attention_see_its_dialect(heavy):
    seen = []
    attentions(heavy)[1].register_forward_hook(
        lambda _, args, kwargs, out: seen.append((type(kwargs["past_key_value"]), out[2][0].shape[2])), with_kwargs=True
    )
    generate(heavy, tokens(10), 2)
    assert seen == [(type(None), 7), (tuple, 7)]


def test_one_layer_used_twice_gets_two_slots(shifted):
    shifted.model.layers[2] = shifted.model.layers[0]
    assert torch.equal(generate(shifted, tokens(10)), recompute(shifted, tokens(10)))
    assert fed(shifted)[:4] == [10, 10, 1, 1]


def test_strict_reload_tolerates_buffers_that_old_releases_saved(installed):
    model = old_code("position_shift").convert(tiny("gpt_neox"))
    weights = model.state_dict()
    model.gpt_neox.layers[0].attention.register_buffer("masked_bias", torch.tensor(-1e9))
    model.load_state_dict(
        {**weights, "gpt_neox.layers.1.attention.rotary_emb.inv_freq": 500 ** -torch.tensor([0, 0.5])}
    )
    del weights["gpt_neox.layers.0.attention.dense.bias"]
    with pytest.raises(RuntimeError, match=r"dense\.bias"):
        model.load_state_dict(weights)


def test_rotary_that_ignores_the_config_is_kept_with_one_warning(installed):
    model = tiny()
    for layer in model.model.layers:
        weights = layer.self_attn.state_dict()
        layer.self_attn = old_code("heavy_hitter").HeavyHitterAttention(config_for(rope_theta=10000.0), recent=99)
        layer.self_attn.load_state_dict(weights)
    with pytest.warns(kvcompat.CompatWarning, match="base 10000") as caught:
        logits = kvcompat.patch(model)(tokens(6)).logits
    assert sum(warning.category is kvcompat.CompatWarning for warning in caught) == 1
    close(logits, tiny(rope_theta=10000.0)(tokens(6)).logits)


@pytest.mark.skipif(RELEASE < (4, 45), reason="the scaling came later")
def test_old_attention_on_a_model_with_later_rope_scaling(installed):
    scaling = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    scaling["original_max_position_embeddings"] = 16
    model = old_code("position_shift").convert(tiny(rope_scaling=scaling))
    close(model(tokens(30)).logits, tiny(rope_scaling=scaling)(tokens(30)).logits)
    assert fed(model) == [30]


@pytest.mark.skipif(RELEASE < (4, 53), reason="earlier releases' own windows differ by one token from one to the next")
@pytest.mark.parametrize(
    ("family", "window"),
    [("mistral", {}), ("phi3", {}), ("qwen2", {"use_sliding_window": True, "max_window_layers": 1})],
)
def test_sliding_window(family, window):
    wanted = recompute(tiny(family, sliding_window=4, **window), tokens(10))
    stock = kvcompat.patch(tiny(family, sliding_window=4, **window))
    wrappers = old_code("after_stock")
    wrappers.fade = lambda present: present
    old = wrappers.convert(tiny(family, sliding_window=4, **window))
    assert torch.equal(generate(stock, tokens(10)), wanted)
    assert torch.equal(generate(old, tokens(10)), wanted)
    assert fed(old) == STEPS
