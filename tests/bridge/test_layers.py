"""Layers and attention that old code calls by itself, and what it puts around them."""

import copy

import pytest
import torch
import transformers
from torch import nn
from transformers.models.llama import modeling_llama

import kvcompat
from kvcompat.history.releases import parse
from tests.support.conventions import METHODS
from tests.support.models import FAMILIES, RELEASE, close, fed, generate, old_code, padded, recompute, tiny, tokens

OWN_FORWARDS = [
    name
    for name, method in METHODS.items()
    if method.parts not in ((), ("hooks",)) and parse(method.release) <= RELEASE
]
since_4_44 = pytest.mark.skipif(RELEASE < (4, 44), reason="the code is for a later release")


def before_last_layer(model, ids):
    return model(ids, attention_mask=(ids != 0).long(), output_hidden_states=True).hidden_states[-2]


def close_where_real(got, wanted, ids):
    close(got[ids != 0], wanted[ids != 0])


@pytest.mark.parametrize("written_for", ["4.33", {"old_layer_by_layer": "4.33"}])
@pytest.mark.parametrize("family", FAMILIES)
def test_caught_arguments_replayed(family, written_for):
    wanted = before_last_layer(tiny(family), padded())
    kvcompat.install(written_for)
    close_where_real(old_code("layer_by_layer").replay_all(tiny(family), padded()), wanted, padded())


@pytest.mark.parametrize("ids", [tokens(6, rows=2), padded()], ids=["whole", "padded"])
@pytest.mark.parametrize("method", [None, "position_shift", *(["early_cache"] if RELEASE >= (4, 37) else [])])
def test_mask_and_positions_replayed(method, ids, installed):
    model = tiny(backend="eager" if RELEASE == (4, 37) else None)  # whose sdpa gives eager code no mask
    model = old_code(method).convert(model) if method else model
    wanted = model(ids, attention_mask=(ids != 0).long(), output_hidden_states=True, use_cache=False).hidden_states[-2]
    close_where_real(old_code("layer_by_layer").replay_some(model, ids), wanted, ids)


def test_layer_given_its_own_pair(installed):
    model, hidden = kvcompat.patch(tiny(), written_for="4.33"), torch.randn(1, 5, 32, generator=torch.manual_seed(0))
    layer, mask = model.model.layers[1], torch.full((1, 1, 5, 5), -1e9).triu(1)
    whole, weights, _ = layer(hidden, mask, torch.arange(5)[None], None, True, True)
    _, past = layer(hidden[:, :4], attention_mask=mask[..., :4, :4], position_ids=torch.arange(4)[None], use_cache=True)
    last, present = layer(hidden[:, 4:], position_ids=torch.tensor([[4]]), past_key_value=past, use_cache=True)
    close(last, whole[:, 4:])
    assert (weights.shape, past[0].shape[2], present[0].shape[2]) == ((1, 4, 5, 5), 4, 5)


def test_attention_called_by_itself(installed):
    model, hidden = tiny(backend="eager"), torch.randn(1, 4, 32, generator=torch.manual_seed(0))
    output, weights, _ = model.model.layers[0].self_attn(
        hidden, position_ids=torch.arange(4)[None], output_attentions=True
    )
    assert (output.shape, weights.shape) == (hidden.shape, (1, 4, 4, 4))


@pytest.mark.skipif(RELEASE < (4, 54), reason="layers return tuples")
def test_layer_called_the_new_way_returns_a_tensor():
    model, hidden = tiny(), torch.ones(2, 3, 32)
    angles = model.model.rotary_emb(hidden, torch.arange(3)[None])
    wanted = model.model.layers[0](hidden, position_embeddings=angles)
    kvcompat.patch(model)
    got = model.model.layers[0](hidden, position_embeddings=angles)
    assert torch.equal(got[0], wanted[0])
    assert torch.equal(got, wanted)


def test_hook_that_reads_the_first_output(installed):
    model, seen = kvcompat.patch(tiny(), written_for="4.47"), []
    model.model.layers[1].register_forward_hook(lambda module, args, output: seen.append(output[0]))
    model(tokens(4, rows=2))
    close(seen[0], before_last_layer(tiny(), tokens(4, rows=2)))


def test_hook_that_changes_the_mask_reaches_old_attention(shifted):
    def only_itself(module, args, kwargs):
        return args, {**kwargs, "attention_mask": (torch.eye(4)[None, None] - 1) * 1e9}

    shifted.model.layers[0].register_forward_pre_hook(only_itself, with_kwargs=True)
    close(shifted(tokens(4), output_attentions=True).attentions[0][0, 0], torch.eye(4))


@pytest.mark.skipif(RELEASE < (4, 56), reason="the hook is for a later release")
def test_attention_hook_that_reads_old_keywords(installed):
    def watch(module, args, kwargs, output):
        seen.append((kwargs["past_key_values"].get_seq_length(), int(kwargs["cache_position"][-1])))

    model, seen = tiny(), []
    model.model.layers[0].self_attn.register_forward_hook(watch, with_kwargs=True)
    assert torch.equal(generate(model, tokens(4), 2), generate(tiny(), tokens(4), 2))
    assert seen == [(4, 3), (5, 4)]


def test_wrapper_layer_keeps_hidden_states_and_cache(installed):
    class Scaled(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, hidden_states, **kwargs):
            outputs = self.inner(hidden_states, **kwargs)
            return (outputs[0] * 1.0, *outputs[1:])

    model = tiny()
    model.model.layers[1] = Scaled(model.model.layers[1])
    close(before_last_layer(model, tokens(5)), before_last_layer(tiny(), tokens(5)))
    assert torch.equal(generate(model, padded()), generate(tiny(), padded()))


@pytest.mark.parametrize("name", [*OWN_FORWARDS, *(["cache_position"] if RELEASE >= (4, 47) else [])])
def test_checkpointing_gives_the_same_gradients(name, installed):
    @torch.enable_grad()
    def gradient(checkpoints):
        model = kvcompat.patch(METHODS[name].build("llama"), METHODS[name].release).train()
        if checkpoints:
            model.gradient_checkpointing_enable()
        model(padded(), attention_mask=(padded() != 0).long(), use_cache=False).logits[:, 3:].square().mean().backward()
        assert len(fed(model)) == 1 + checkpoints or "model" in name or "subclasses" in name
        return model.model.layers[0].self_attn.q_proj.weight.grad

    close(gradient(True), gradient(False))


@pytest.mark.parametrize("name", [None, *(name for name in ("early Cache", "cache_position") if RELEASE >= (4, 47))])
@torch.enable_grad()
def test_prefix_tuning(name, installed):
    model, ids = kvcompat.patch(METHODS[name].build("llama") if name else tiny()), tokens(7)
    prefix = [
        [x.detach().requires_grad_() for x in pair] for pair in kvcompat.patch(tiny())(ids[:, :4]).past_key_values
    ]

    def loss(pairs):
        return model(ids[:, 4:], attention_mask=torch.ones(1, 7), past_key_values=pairs).logits.square().mean()

    (gradient,) = torch.autograd.grad(loss(prefix), prefix[0][1])
    step = 1e-2 * gradient / gradient.norm()
    up, down = (loss([[prefix[0][0], prefix[0][1] + way * step], *prefix[1:]]) for way in (1, -1))
    assert float(up - down) / 2e-2 == pytest.approx(float(gradient.norm()), rel=0.05)


@since_4_44
@pytest.mark.parametrize("name", ["Cache layer", "Cache model", "early Cache"])
def test_one_prefix_serves_many_continuations(name, installed):
    model = kvcompat.patch(METHODS[name].build("llama"), "4.41" if RELEASE == (4, 44) else None)
    past = model(tokens(5)).past_key_values
    close(*(model(tokens(3, 1), past_key_values=past).logits for _ in range(2)))


@since_4_44
def test_callers_cache_is_updated_in_place_and_a_copy_runs_its_own_weights(installed):
    model, cache = METHODS["early Cache"].build("llama"), transformers.DynamicCache()
    assert model(tokens(5), past_key_values=cache).past_key_values is cache
    assert cache.get_seq_length() == 5
    twin = copy.deepcopy(model)
    twin.model.layers[0].self_attn.o_proj.weight.zero_()
    assert not torch.allclose(twin(tokens(3)).logits, model(tokens(3)).logits)


@pytest.mark.skipif(RELEASE < (4, 47), reason="the code is for a later release")
@pytest.mark.parametrize("family", ["mistral", "qwen2"])
def test_cache_era_attention_in_a_sliding_window(family, installed):
    window = {"sliding_window": 4, "use_sliding_window": True, "max_window_layers": 0}
    model = old_code("early_cache").convert(tiny(family, "eager", **window))
    weights = model(tokens(9), output_attentions=True).attentions[0][0, 0]
    assert (weights > 0).sum(1).tolist() == [1, 2, 3, 4, 4, 4, 4, 4, 4]


@since_4_44
def test_own_update_causal_mask(installed):
    def both_ways(self, attention_mask, input_tensor, cache_position, past_key_values, output_attentions):
        return input_tensor.new_zeros(1, 1, len(cache_position), int(cache_position[-1]) + 1)

    model = tiny()
    model.model._update_causal_mask = both_ways.__get__(model.model)
    changed = tokens(4)
    changed[0, -1] = 1
    assert not torch.allclose(model(tokens(4)).logits[0, 0], model(changed).logits[0, 0], atol=1e-3)


@pytest.mark.skipif(RELEASE < (4, 42), reason="the code is for a later release")
def test_own_rotary_that_takes_positions(installed):
    class Halved(modeling_llama.LlamaRotaryEmbedding):
        def forward(self, x, position_ids):
            return super().forward(x, position_ids / 2)

    model = tiny()
    for layer in model.model.layers:
        layer.self_attn.rotary_emb = Halved(8, 64, 500.0)
    wanted = recompute(tiny(rope_scaling={"type": "linear", "factor": 2.0}), tokens(8))
    assert torch.equal(generate(model, tokens(8)), wanted)
    assert not torch.equal(wanted, generate(tiny(), tokens(8)))


@pytest.mark.skipif(RELEASE < (4, 53), reason="the builder came later")
def test_create_causal_mask_with_old_keywords(installed):
    from transformers.masking_utils import create_causal_mask

    given = {"input_embeds": torch.ones(1, 3, 32), "cache_position": torch.arange(3), "past_key_values": None}
    mask = create_causal_mask(config=tiny(backend="eager").config, attention_mask=None, **given)
    assert torch.equal(mask[0, 0] == 0, torch.ones(3, 3).tril().bool())


@pytest.mark.skipif(RELEASE < (4, 47), reason="the code is for a later release")
class TestBackendClasses:
    def test_patch_to_the_class_in_use(self, installed):
        wanted = generate(tiny(), padded(), 3)
        with pytest.MonkeyPatch.context() as monkeypatch:
            monkeypatch.setattr(modeling_llama.LlamaSdpaAttention, "forward", sdpa_forward(), raising=False)
            model = tiny(backend="sdpa")
            assert torch.equal(generate(model, padded(), 3), wanted)
            assert fed(model) == [10, 1, 1]
            eager = kvcompat.patch(tiny(backend="eager"))  # which passed over that class on the old release too
            assert torch.equal(generate(eager, padded(), 3), wanted)
            assert not hasattr(eager.model.layers[0].self_attn, "fed")

    def test_flash_patch_gets_the_padding_alone(self, installed):
        def forward(self, hidden_states, attention_mask=None, past_key_value=None, cache_position=None, **kwargs):
            assert not self._flash_attn_uses_top_left_mask
            masks.append(attention_mask)
            return hidden_states, None, past_key_value

        model, masks, padding = tiny(), [], (padded() != 0).long()
        model.config._attn_implementation = "flash_attention_2"
        with pytest.MonkeyPatch.context() as monkeypatch:
            monkeypatch.setattr(modeling_llama.LlamaFlashAttention2, "forward", forward, raising=False)
            if RELEASE == (4, 47):  # which chose the class when the model was built, and asked flash_attn's version
                kvcompat.install(emulate_flash_attn=True)
                for layer in model.model.layers:
                    layer.self_attn = modeling_llama.LlamaFlashAttention2(model.config, layer.self_attn.layer_idx)
            model(padded(), attention_mask=padding, use_cache=False)
            model(tokens(4), attention_mask=torch.ones(1, 4), use_cache=False)
        assert torch.equal(masks[0], padding)
        assert masks[-1] is None

    def test_class_put_in_the_registry(self, installed):
        mine = type("Mine", (modeling_llama.LlamaSdpaAttention,), {"forward": sdpa_forward(), "__module__": __name__})
        with pytest.MonkeyPatch.context() as monkeypatch:
            monkeypatch.setitem(modeling_llama.LLAMA_ATTENTION_CLASSES, "sdpa", mine)
            model = tiny(backend="sdpa")
        assert torch.equal(generate(model, padded(), 3), generate(tiny(), padded(), 3))
        assert fed(model) == [10, 1, 1]

    def test_found_by_class(self):
        kvcompat.install()
        sdpa, eager = (tiny(backend=backend).model.layers[0].self_attn for backend in ("sdpa", "eager"))
        assert isinstance(sdpa, modeling_llama.LlamaSdpaAttention)
        assert not isinstance(eager, modeling_llama.LlamaSdpaAttention | modeling_llama.LlamaFlashAttention2)
        kvcompat.install(written_for="4.40")
        assert type(tiny(backend="sdpa").model.layers[0].self_attn).__name__ == "LlamaSdpaAttention"


def sdpa_forward():
    project = old_code("forgetting").project

    def forward(self, hidden_states, attention_mask=None, position_ids=None, past_key_value=None, **kwargs):
        vars(self).setdefault("fed", []).append(hidden_states.shape[1])
        q, k, v = project(self, hidden_states)
        q, k = modeling_llama.apply_rotary_pos_emb(q, k, *self.rotary_emb(v, position_ids))
        k, v = past_key_value.update(k, v, self.layer_idx, {"cache_position": kwargs["cache_position"]})
        is_causal = attention_mask is None and q.shape[2] > 1
        mixed = nn.functional.scaled_dot_product_attention(
            q, k, v, attention_mask, is_causal=is_causal, enable_gqa=True
        )
        return self.o_proj(mixed.transpose(1, 2).flatten(2)), None, past_key_value

    return forward


@pytest.mark.skipif(RELEASE < (4, 47), reason="the code is for a later release")
def test_cache_era_attention_with_a_static_cache(installed):
    model = tiny(backend="sdpa")
    for layer in model.model.layers:
        layer.self_attn.forward = sdpa_forward().__get__(layer.self_attn)
    cache = transformers.StaticCache(model.config, 2, 20, "cpu", torch.float32)
    assert torch.equal(generate(model, padded(), past_key_values=cache), generate(tiny(), padded()))


@since_4_44
def test_subclass_that_returns_fewer_keys_than_it_was_given(installed):
    class Window(transformers.DynamicCache):
        def update(self, key_states, value_states, layer_idx, cache_kwargs=None):
            super().update(key_states, value_states, layer_idx, cache_kwargs)
            if key_states.shape[2] == 1:
                self.key_cache[layer_idx] = self.key_cache[layer_idx][:, :, -4:]
                self.value_cache[layer_idx] = self.value_cache[layer_idx][:, :, -4:]
            return self[layer_idx]

    got = generate(tiny(backend="eager"), tokens(3), 8, past_key_values=Window())
    assert torch.equal(got, recompute(tiny("mistral", "eager", sliding_window=4), tokens(3), 8))


@pytest.mark.skipif(RELEASE < (4, 47), reason="the code is for a later release")
def test_cast_model_rounds_the_frequencies_of_old_attention_too(installed):
    stock, model = tiny(backend="sdpa").bfloat16().float(), tiny(backend="sdpa").bfloat16().float()
    model.model.rotary_emb.bfloat16()
    for layer in model.model.layers:
        layer.self_attn.forward = sdpa_forward().__get__(layer.self_attn)
    far = torch.arange(0, 6000, 1000)[None]
    close(model(tokens(6), position_ids=far).logits, stock(tokens(6), position_ids=far).logits)


@pytest.mark.skipif(RELEASE < (4, 56), reason="the code is for a later release")
def test_model_forward_written_for_the_installed_release_is_left_alone(installed):
    def forward(self, input_ids=None, attention_mask=None, output_attentions=None, return_dict=None, **kwargs):
        hidden, positions = self.embed_tokens(input_ids), torch.arange(input_ids.shape[1])[None]
        angles = self.rotary_emb(hidden, positions)
        for layer in self.layers:
            hidden = layer(
                hidden, attention_mask=None, position_ids=positions, use_cache=False, position_embeddings=angles
            )
        return transformers.modeling_outputs.BaseModelOutputWithPast(self.norm(hidden))

    model = tiny()
    model.model.forward = forward.__get__(model.model)
    assert torch.equal(model(tokens(4, rows=2)).logits, tiny()(tokens(4, rows=2)).logits)
    assert "bridged: no" in kvcompat.explain(model)


def test_forwards_replaced_on_the_classes_before_install():
    code, names = old_code("tuple_outer"), ("LlamaModel", "LlamaDecoderLayer")
    wanted = generate(kvcompat.patch(code.convert(tiny(), parts=("layer", "decoder"))), padded())
    kvcompat.uninstall()
    with pytest.MonkeyPatch.context() as monkeypatch:
        for name, forward in zip(names, (code.decoder, code.layer), strict=True):
            monkeypatch.setattr(getattr(modeling_llama, name), "forward", forward)
        model = tiny()
        for module in (model.model, *model.model.layers):
            module.fed, module.budget = [], None
        assert torch.equal(generate(kvcompat.patch(model), padded()), wanted)
        kvcompat.uninstall()


def test_rotary_rebuilt_after_its_settings_changed(installed):
    model = tiny()
    for layer in model.model.layers:
        layer.self_attn.rope_theta = 50.0
        layer.self_attn._init_rope()
    close(model(tokens(9)).logits, tiny(rope_theta=50.0)(tokens(9)).logits)
