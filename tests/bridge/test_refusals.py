"""Bad input gets an error that names the cause, and changes nothing."""

import pytest
import torch
from transformers.models.llama import modeling_llama

import kvcompat
from kvcompat import CompatError
from tests.support.models import RELEASE, close, fed, generate, old_code, padded, tiny, tokens

BROKEN = {
    "shallow": (lambda past: past[:2], "2 layers, but the model has 3"),
    "deep": (lambda past: past + past[:1], "4 layers, but the model has 3"),
    "head_size": (lambda past: (*past[:2], (past[2][0][..., :4], past[2][1][..., :4])), r"Layer 2 .*\[1, 2, 5, 4\]"),
    "batch": (lambda past: [[x.repeat(2, 1, 1, 1) for x in pair] for pair in past], r"\[2, 2, 5, 8\]"),
    "uneven_pair": (lambda past: [(k, v[:, :, 1:]) for k, v in past], r"\[1, 2, 4, 8\]"),
    "no_batch_axis": (lambda past: [(k[0], v[0]) for k, v in past], r"\[2, 5, 8\]"),
    "gap": (lambda past: (past[0], None, past[2]), "Layer 1 of the cache holds None"),
    "dictionary": (lambda past: dict(enumerate(past)), "dict is not a cache"),
}


@pytest.mark.parametrize("old", [False, True])
@pytest.mark.parametrize("fault", BROKEN)
def test_broken_cache(fault, old, shifted):
    model, ids, (spoil, message) = shifted if old else kvcompat.patch(tiny()), tokens(8), BROKEN[fault]
    past = model(ids[:, :5]).past_key_values
    with pytest.raises(CompatError, match=message):
        model(ids[:, 5:], past_key_values=spoil(past))
    with pytest.raises(CompatError):
        generate(model, ids, past_key_values=spoil(past))
    assert not old or fed(model) == [5]
    close(model(ids[:, 5:], past_key_values=past).logits, tiny()(ids).logits[:, 5:])


def test_broken_cache_for_attention_that_has_never_run(shifted):
    with pytest.raises(CompatError, match="Layer 0"):
        shifted(tokens(2), past_key_values=[(torch.zeros(1, 2, 5, 3),) * 2] * 3)


@pytest.mark.parametrize("old", [False, True])
def test_padded_cache_shrunk_without_its_mask(old, shifted):
    model, ids = shifted if old else kvcompat.patch(tiny()), padded(13)
    mask = (ids != 0).long()
    past = model(ids[:, :12], attention_mask=mask[:, :12]).past_key_values
    past = old_code("position_shift").keep_sinks_and_window(past)
    with pytest.raises(CompatError, match="covers 13 tokens, but the cache holds 8"):
        model(ids[:, 12:], attention_mask=mask, past_key_values=past)


def test_refused_model_leaves_the_process_alone():
    before, linear = modeling_llama.LlamaModel.forward, torch.nn.Linear(2, 2)
    with pytest.raises(CompatError, match="not a transformers model"):
        kvcompat.patch(linear)
    assert "refused" in kvcompat.explain(linear)
    assert modeling_llama.LlamaModel.forward is before


def test_not_a_model():
    with pytest.raises(CompatError, match="not on a str"):
        kvcompat.patch("gpt2")


@pytest.mark.parametrize("written_for", ["latest", 4.4])
def test_bad_written_for(written_for):
    with pytest.raises(CompatError, match=r"4\.33"):
        kvcompat.patch(tiny(), written_for=written_for)


def attach(forward):
    model = tiny()
    for layer in model.model.layers:
        layer.self_attn.forward = forward.__get__(layer.self_attn)
    return model


def test_dialect_that_cannot_be_told_until_it_is_named(installed):
    implementations = {"shift": old_code("position_shift").llama_forward}
    model = attach(lambda self, *args, **kwargs: implementations["shift"](self, *args, **kwargs))
    members = [set(vars(module)) for module in model.modules()]
    with pytest.raises(CompatError, match="written_for"):
        kvcompat.patch(model)
    assert members == [set(vars(module)) for module in model.modules()]
    assert torch.equal(generate(kvcompat.patch(model, written_for="4.33"), tokens(5)), generate(tiny(), tokens(5)))
    assert fed(model) == [5, 1, 1, 1, 1, 1]


def test_attention_that_returns_no_cache(installed):
    inner = old_code("position_shift").llama_forward

    def forward(self, hidden_states, attention_mask, position_ids, past_key_value, output_attentions, use_cache):
        return inner(self, hidden_states, attention_mask, position_ids, past_key_value, output_attentions, False)

    with pytest.raises(CompatError, match="returned no cache for layer 0"):
        attach(forward)(tokens(3))
    close(attach(forward)(tokens(3), use_cache=False).logits, tiny()(tokens(3)).logits)


@pytest.mark.skipif(RELEASE < (4, 38), reason="this release speaks the convention")
def test_attention_that_cannot_reach_its_cache(installed):
    def forward(self, hidden_states, attention_mask=None, cache_position=None):
        return hidden_states, None, None

    with pytest.raises(CompatError, match="does not take the cache"):
        kvcompat.patch(attach(forward), written_for="4.44")(tokens(3))


@pytest.mark.skipif(RELEASE < (4, 42), reason="generate makes no static cache")
def test_static_cache(heavy):
    with pytest.raises(CompatError, match="StaticCache"):
        generate(heavy, tokens(4), cache_implementation="static")


def test_drafts_cannot_be_taken_back_from_an_evicting_cache(heavy):
    with pytest.raises(CompatError, match="evicts"):
        generate(heavy, tokens(10), assistant_model=tiny(rope_theta=50.0), eos_token_id=2)
