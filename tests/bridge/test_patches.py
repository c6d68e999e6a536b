"""Whatever user code has put into a model or its modeling module takes effect, or the call raises."""

import copy
import cProfile
import importlib.util

import pytest
import torch
import transformers
from transformers.models.llama import modeling_llama

import kvcompat
from kvcompat import CompatError
from tests.support.models import LAYERS, RELEASE, close, generate, padded, recompute, tiny, tokens
from tests.support.other_models import other

IDS = tokens(8)


def since(release):
    return pytest.mark.skipif(release > RELEASE, reason="the code is newer than this release")


def attentions(model):
    return [layer.self_attn for layer in model.model.layers]


def without_values(model):
    for module in attentions(model := copy.deepcopy(model)):
        module.v_proj.weight.zero_()
    return model(IDS).logits


@since((4, 44))
@pytest.mark.parametrize("build", [tiny, lambda: other("gemma")])
def test_replaced_function_that_only_the_old_backend_called(build, monkeypatch):
    kvcompat.install("4.44")
    model = build()
    wanted, modeling = without_values(model), importlib.import_module(type(model).__module__)
    stock = modeling.repeat_kv
    monkeypatch.setattr(modeling, "repeat_kv", lambda states, times: stock(states * 0, times))
    close(model(IDS).logits, wanted)


@since((4, 53))
def test_quiet_where_the_old_release_passed_it_over_too(monkeypatch):
    kvcompat.install("4.53")
    model = tiny(backend="sdpa")
    wanted = model(IDS).logits
    monkeypatch.setattr(modeling_llama, "repeat_kv", lambda states, times: 1 / 0)
    monkeypatch.setattr(modeling_llama.LlamaModel, "_update_causal_mask", lambda *args: 1 / 0, raising=False)
    assert torch.equal(model(IDS).logits, wanted)


def test_replaced_rotate_half(monkeypatch):
    kvcompat.install("4.33")
    model = tiny()
    monkeypatch.setattr(modeling_llama, "rotate_half", lambda x: x * 0)
    wanted = model(IDS).logits
    attentions(model)[0].rotary_emb.register_forward_hook(lambda *args: None)  # so that old attention runs
    close(model(IDS).logits, wanted)
    monkeypatch.undo()
    assert not torch.allclose(model(IDS).logits, wanted, atol=1e-2)


@pytest.mark.parametrize("edit", ["hook", "in place", "assigned"])
def test_edited_tables(edit):
    kvcompat.install("4.33")
    model, bystander = tiny(), tiny()
    untouched, scaled = model(IDS).logits, copy.deepcopy(model)
    for module, twin in zip(attentions(model), attentions(scaled), strict=True):
        twin.q_proj.weight.mul_(4)
        rotary = module.rotary_emb
        if edit == "hook":
            rotary.register_forward_hook(lambda module, args, tables: (tables[0] * 2, tables[1] * 2))
        elif edit == "in place":
            rotary.cos_cached[...] *= 2
            rotary.sin_cached[...] *= 2
        else:
            rotary.cos_cached, rotary.sin_cached = rotary.cos_cached * 2, rotary.sin_cached * 2
    close(model(IDS).logits, scaled(IDS).logits)
    attentions(bystander)[0].rotary_emb.register_forward_hook(lambda *args: None)
    close(bystander(IDS).logits, untouched)


class Stretched(torch.nn.Module):
    def __init__(self, dim, max_position_embeddings=2048, base=10000, device=None):
        super().__init__()
        self.register_buffer("inv_freq", (8 * base) ** (-torch.arange(0, dim, 2) / dim), persistent=False)

    def forward(self, x, seq_len=None):
        angles = torch.outer(torch.arange(seq_len), self.inv_freq).repeat(1, 2)
        return angles.cos(), angles.sin()


@since((4, 37))
@pytest.mark.parametrize("way", ["class", "constructor", "forward"])
def test_rotary_changed_before_the_model_is_built(way, monkeypatch, tmp_path):
    wanted = recompute(tiny(rope_theta=4000.0), IDS)
    tiny().save_pretrained(tmp_path)
    kvcompat.install("4.37")
    cls = modeling_llama.LlamaRotaryEmbedding
    stock = cls.__init__

    def __init__(self, dim, max_position_embeddings=2048, base=10000, device=None):
        stock(self, dim, max_position_embeddings, 8 * base, device)

    def forward(self, x, seq_len=None):
        return Stretched(self.dim, base=self.base)(x, seq_len)

    target = {"class": (modeling_llama, cls.__name__, Stretched), "constructor": (cls, "__init__", __init__)}
    with monkeypatch.context() as patching:
        patching.setattr(*target.get(way, (cls, "forward", forward)))
        model = transformers.LlamaForCausalLM.from_pretrained(tmp_path)
        assert torch.equal(generate(model, IDS), wanted)
    assert not torch.equal(wanted, recompute(tiny(), IDS))


@since((4, 43))
@pytest.mark.parametrize("way", ["class", "attribute"])
def test_own_rotary_that_cannot_know_the_scaling(way, monkeypatch):
    scaling = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    kvcompat.install("4.37")
    if way == "class":
        monkeypatch.setattr(modeling_llama, "LlamaRotaryEmbedding", Stretched)

    def run():
        model = tiny(rope_scaling=scaling | {"original_max_position_embeddings": 16})
        attentions(model)[0].rotary_emb = Stretched(8)
        model(IDS)

    with pytest.raises(CompatError, match="'llama3' RoPE"):
        run()


def test_hook_on_a_dropout_that_later_attention_only_reads():
    kvcompat.install("4.33")
    model = tiny("gpt2")
    attention, keep = model.transformer.h[0].attn, torch.tensor([1.0, 0.0, 1.0, 1.0])
    with attention.attn_dropout.register_forward_hook(lambda module, args, weights: weights * keep[:, None, None]):
        got = model(IDS).logits
    attention.c_proj.weight[8:16] = 0
    close(got, model(IDS).logits)


@pytest.mark.parametrize("family", ["bloom", "gptj"])
def test_head_mask(family):
    kvcompat.install("4.33")
    model, heads = other(family), torch.ones(2, 4)
    heads[0, 1] = 0
    got, layer = model(IDS, head_mask=heads).logits, model.transformer.h[0]
    (layer.self_attention.dense if family == "bloom" else layer.attn.out_proj).weight[:, 8:16] = 0
    close(got, model(IDS).logits)


@since((4, 53))
class TestNothingStandsIn:
    class Converter:
        @staticmethod
        def _ignore_causal_mask_sdpa(*args, **kwargs):
            return False

    def test_a_class(self, monkeypatch):
        kvcompat.install("4.40")
        monkeypatch.setattr(modeling_llama, "AttentionMaskConverter", self.Converter, raising=False)
        model = tiny()
        with pytest.raises(CompatError, match=r"AttentionMaskConverter was replaced.*4\.40 would have used it"):
            model(IDS)

    def test_a_value(self):
        kvcompat.install("4.38")
        model = tiny()
        model.model.causal_mask = torch.ones(64, 64).triu(2)
        with pytest.raises(CompatError, match=r"LlamaModel\.causal_mask"):
            model(IDS)

    def test_under_a_profiler(self):
        kvcompat.install("4.38")
        model = tiny()
        model.model.causal_mask = torch.ones(64, 64).triu(2)
        with pytest.raises(CompatError, match="causal_mask"), cProfile.Profile():
            model(IDS)

    def test_the_loss(self, monkeypatch):
        class Smoothed(torch.nn.CrossEntropyLoss):
            def forward(self, *args):
                return super().forward(*args) + 1

        kvcompat.install("4.40")
        monkeypatch.setattr(modeling_llama, "CrossEntropyLoss", Smoothed, raising=False)
        model = tiny()
        assert model(IDS).logits.isfinite().all()
        with pytest.raises(CompatError, match="CrossEntropyLoss"):
            model(IDS, labels=IDS)


def test_sizes_that_follow_pruned_weights_are_no_patch():
    kvcompat.install("4.33")
    model = tiny()
    wanted = model(IDS).logits
    for module in attentions(model):
        module.num_heads, module.hidden_size = 4, 32
    assert torch.equal(model(IDS).logits, wanted)


@pytest.mark.parametrize("order", [[0, 1, 0, 2], [2, 0], [2, 1, 0]])
def test_layers_added_dropped_or_moved(order):
    stock, oracle = tiny(), tiny(num_hidden_layers=len(order))
    for layer, place in zip(oracle.model.layers, order, strict=True):
        layer.load_state_dict(stock.model.layers[place].state_dict())
    wanted = recompute(oracle, IDS)
    kvcompat.install("4.33")
    model = tiny()
    model.model.layers = torch.nn.ModuleList(copy.deepcopy(model.model.layers[place]) for place in order)
    assert model.config.num_hidden_layers == LAYERS
    assert torch.equal(generate(model, IDS), wanted)


@since((4, 43))
class TestCaches:
    @pytest.fixture(autouse=True)
    def _written_for(self):
        kvcompat.install("4.43")

    def with_attention(self, forward):
        model = tiny(backend="eager")
        cls = type("Own", (modeling_llama.LlamaAttention,), {"forward": forward})
        for module in attentions(model):
            module.__class__ = cls
        return model

    def test_attention_returns_another(self):
        class Other(transformers.DynamicCache):
            pass

        def forward(self, hidden_states, past_key_value=None, **kwargs):
            own = Other()
            own.key_cache, own.value_cache = past_key_value.key_cache, past_key_value.value_cache
            return modeling_llama.LlamaAttention.forward(self, hidden_states, past_key_value=own, **kwargs)

        model = self.with_attention(forward)
        cache = model(IDS[:, :7], past_key_values=transformers.DynamicCache()).past_key_values
        assert isinstance(cache, Other)
        close(model(IDS[:, 7:], past_key_values=cache).logits, tiny()(IDS).logits[:, 7:])

    def test_class_put_in_the_modeling_module(self, monkeypatch):
        class Silent(transformers.DynamicCache):
            def update(self, keys, values, layer_idx, cache_kwargs=None):
                return super().update(keys, values * 0, layer_idx, cache_kwargs)

        wanted = without_values(model := tiny())
        monkeypatch.setattr(modeling_llama, "DynamicCache", Silent)
        past = model(IDS[:, :7]).past_key_values
        close(model(IDS[:, 7:], past_key_values=past).logits, wanted[:, 7:])

    def test_a_pass_that_only_scores(self):
        def forward(self, hidden_states, past_key_value=None, **kwargs):
            seen.append(past_key_value.get_seq_length(self.layer_idx))
            return *modeling_llama.LlamaAttention.forward(self, hidden_states, **kwargs)[:2], past_key_value

        seen = []
        close(self.with_attention(forward)(IDS).logits, tiny()(IDS).logits)
        assert seen == [0] * LAYERS

    def test_shared_lists(self):
        model, first, second = tiny(), transformers.DynamicCache(), transformers.DynamicCache()
        model(IDS[:, :4], past_key_values=first)
        second.key_cache, second.value_cache = first.key_cache, first.value_cache
        model(IDS[:, 4:7], past_key_values=second)
        second.key_cache, second.value_cache = [], []
        close(model(IDS[:, 7:], past_key_values=first).logits, model(IDS).logits[:, 7:])

    def test_uneven_layers(self):
        model = tiny(backend="sdpa", num_hidden_layers=2)
        pairs = [list(pair) for pair in model(IDS[:, :7], use_cache=True).past_key_values]
        pairs[1] = [tensor[:, :, -3:] for tensor in pairs[1]]
        hidden = model(IDS, output_hidden_states=True).hidden_states[1][:, -4:]
        last = tiny(num_hidden_layers=1)
        last.model.layers[0].load_state_dict(model.model.layers[1].state_dict())
        wanted = last(inputs_embeds=hidden, position_ids=torch.arange(4, 8)[None]).logits[:, -1:]
        close(model(IDS[:, 7:], past_key_values=pairs).logits, wanted)

    def test_weights_switched_on_in_the_config(self):
        model = tiny(backend="sdpa")
        model.config.output_attentions = True
        close(model(IDS).attentions, tiny(backend="eager")(IDS, output_attentions=True).attentions)

    def test_hook_on_the_model_reads_the_cache(self):
        def watch(module, args, kwargs):
            lengths.append(0 if kwargs["past_key_values"] is None else kwargs["past_key_values"].get_seq_length())

        model, lengths = tiny(), []
        model.register_forward_pre_hook(watch, with_kwargs=True)
        generate(model, padded(), 3)
        assert lengths == [0, 10, 11]


@pytest.mark.parametrize(("family", "shape"), [("bloom", (4, 8, 7)), ("gpt_bigcode", (1, 7, 16))])
def test_callers_get_the_layout_of_their_release(family, shape):
    kvcompat.install("4.33")
    model = other(family)
    past = model(IDS[:, :7], use_cache=True).past_key_values
    assert (past[0][0] if family == "bloom" else past[0]).shape == shape
    close(model(IDS[:, 7:], past_key_values=past).logits, model(IDS).logits[:, 7:])


def test_positions_that_once_skipped_padding():
    kvcompat.install("4.33")
    model, ids = other("biogpt"), padded()
    close(model(ids, attention_mask=(ids != 0).long()).logits[1, 3:], model(ids[1:, 3:]).logits[0])


@since((4, 56))
def test_text_tower_of_a_vision_model():
    text = {"vocab_size": 61, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 8}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "sliding_window": 4}
    text |= {"layer_types": ["sliding_attention", "full_attention"]}
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"image_size": 8, "patch_size": 4}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4, image_token_index=2
    )
    torch.manual_seed(0)
    model = transformers.Gemma3ForConditionalGeneration(config).eval()
    model.model.multi_modal_projector.mm_input_projection_weight.normal_()
    ids = torch.cat([tokens(2), torch.full((1, 4), 2), tokens(3, seed=1)], dim=1)
    inputs = {"pixel_values": torch.rand(1, 3, 8, 8), "token_type_ids": (ids == 2).long()}
    inputs |= {"return_dict_in_generate": True, "output_scores": True}
    wanted, lengths = generate(model, ids, 3, **inputs).scores, []

    def count(module, args, kwargs, output):
        lengths.append(kwargs["past_key_value"].key_cache[module.layer_idx].shape[2])

    model.model.language_model.layers[0].self_attn.register_forward_hook(count, with_kwargs=True)
    close(generate(kvcompat.patch(model, written_for="4.53"), ids, 3, **inputs).scores, wanted)
    assert lengths == [9, 10, 11]


@since((4, 44))
def test_router_logits_beside_an_old_hook():
    options = {"labels": IDS, "output_router_logits": True}
    model = other("mixtral")
    wanted = model(IDS, **options)
    model.model.layers[0].register_forward_hook(lambda module, args, output: (output[0], *output[1:]))
    got = kvcompat.patch(model, written_for="4.40")(IDS, **options)
    close((got.loss, got.aux_loss), (wanted.loss, wanted.aux_loss))
