"""Stock models of all kinds take and return tuples, against a run with no cache."""

import importlib.util
import types

import pytest
import torch

import kvcompat
from tests.support.models import RELEASE, close, generate, padded, tokens
from tests.support.other_models import OTHERS, other, watched

FAMILIES = [name for name in OTHERS if importlib.util.find_spec(f"transformers.models.{name}")]
needs_gemma = pytest.mark.skipif(RELEASE < (4, 48), reason="Gemma took tuples, or did not exist")


def caller(model):
    """Runs the decoder on some tokens, with the same source every time."""
    if not model.config.is_encoder_decoder:
        return lambda ids, **more: model(ids, **more)
    source = torch.linspace(-1, 1, 40).view(1, 4, 10) if model.config.model_type == "whisper" else tokens(5, seed=1)
    return lambda ids, **more: model(source, decoder_input_ids=ids, **more)


@pytest.mark.parametrize("family", FAMILIES)
def test_one_prefix_of_tuples_serves_many_continuations(installed, family):
    model = other(family)
    run, ids = caller(model), tokens(6)
    prefix = tuple(tuple(layer) for layer in run(ids[:, :4], use_cache=True).past_key_values)
    middle = run(ids[:, 4:5], past_key_values=prefix, use_cache=True).past_key_values
    for _ in range(2):
        out = run(ids[:, 5:], past_key_values=middle, use_cache=True)
        close(out.logits, run(ids, use_cache=False).logits[:, 5:])
    assert [len(layer) for layer in out.past_key_values] == [4 if model.config.is_encoder_decoder else 2] * len(prefix)


@pytest.mark.parametrize("family", FAMILIES)
def test_written_for_makes_the_returned_cache_a_value(family):
    model = kvcompat.patch(other(family), written_for="4.33")
    run, ids = caller(model), tokens(6)
    prefix = run(ids[:, :5], use_cache=True, return_dict=False)[1]
    for _ in range(2):
        close(run(ids[:, 5:], past_key_values=prefix).logits, run(ids, use_cache=False).logits[:, 5:])
    assert prefix[0][1].shape[-2] == 5


@pytest.mark.parametrize("written_for", [None, "4.33"])
@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "whisper"])
def test_patched_model_generates_as_before(family, written_for):
    model = kvcompat.patch(other(family), written_for)
    fed = watched(model)
    for beams in (1, 2):
        wanted = generate(other(family), padded(), num_beams=beams)
        assert torch.equal(generate(model, padded(), num_beams=beams), wanted)
        assert fed[-5:] == [1] * 5


def test_bloom_keeps_its_folded_layout():
    keys, values = kvcompat.patch(other("bloom"), written_for="4.33")(tokens(5, rows=2)).past_key_values[0]
    assert (keys.shape, values.shape) == ((8, 8, 5), (8, 5, 8))


@pytest.mark.parametrize("family", ["gptj", "t5", "bart"])
def test_prefix_gets_gradients(installed, family):
    model = other(family)
    prefix = torch.linspace(-1, 1, 2 * 4 * 3 * 8).view(2, 1, 4, 3, 8).requires_grad_()
    copies = 2 if model.config.is_encoder_decoder else 1  # prefix tuning fills the cross-attention pair too
    run = caller(model)
    with torch.enable_grad():
        logits = run(tokens(4), past_key_values=(prefix.repeat(copies, 1, 1, 1, 1),) * 2).logits
        logits.sum().backward()
    assert prefix.grad.abs().sum() > 0
    if family == "bart":  # which ignored such a pair
        close(logits, run(tokens(4), past_key_values=(torch.cat((prefix, -prefix)),) * 2).logits)


@needs_gemma
def test_returned_pairs_outlast_a_sliding_window():
    model, ids = kvcompat.patch(other("starcoder2", sliding_window=3), written_for="4.40"), tokens(8)
    step = model(ids[:, 7:], past_key_values=tuple(model(ids[:, :7]).past_key_values))
    close(step.logits, model(ids, use_cache=False).logits[:, 7:])


@needs_gemma
def test_checkpointing_trains_and_refuses_a_prefix_that_the_host_would_drop():
    model = kvcompat.patch(other("gemma"))
    prefix = tuple(model(tokens(3)).past_key_values)
    model.train().gradient_checkpointing_enable()
    with torch.enable_grad():
        model(tokens(4), labels=tokens(4)).loss.backward()
        assert model.model.layers[0].mlp.up_proj.weight.grad.any()
        if RELEASE >= (4, 53):
            with pytest.raises(kvcompat.CompatError, match="did not use the cache"):
                model(tokens(4)[:, 3:], past_key_values=prefix)
        else:  # a checkpointed layer is still handed its cache
            close(model(tokens(4)[:, 3:], past_key_values=prefix).logits, model(tokens(4)).logits[:, 3:])
    close(model.eval()(tokens(4)[:, 3:], past_key_values=prefix).logits, model(tokens(4)).logits[:, 3:])


@needs_gemma
def test_cache_passed_twice_with_no_evidence_is_refused():
    model = kvcompat.patch(other("gemma"))
    prefix = model(tokens(4)).past_key_values
    model(tokens(1), past_key_values=prefix)
    with pytest.raises(kvcompat.CompatError, match="written_for"):
        model(tokens(1), past_key_values=prefix)


@needs_gemma
@pytest.mark.parametrize(
    ("layers", "shape", "message"),
    [(2, (1, 3, 16), "of shape"), (1, (1, 2, 3, 8), "1 layers"), (3, (1, 2, 3, 8), "layer")],
)
def test_misfit_cache_is_refused(installed, layers, shape, message):
    with pytest.raises(kvcompat.CompatError, match=message):
        other("gemma")(tokens(1), past_key_values=((torch.zeros(shape),) * 2,) * layers)


@needs_gemma
@pytest.mark.parametrize("use_cache", [True, False])
def test_old_attention_is_refused_by_name(installed, use_cache):
    def old_forward(self, hidden_states, past_key_value=None, **kwargs):
        if past_key_value is not None:
            hidden_states = torch.cat([past_key_value[0], hidden_states], dim=1)
        return hidden_states, None

    model = other("gemma")
    attention = model.model.layers[1].self_attn
    attention.forward = types.MethodType(old_forward, attention)
    with pytest.raises(kvcompat.CompatError, match="old_forward"):
        model(tokens(3), use_cache=use_cache)


@pytest.mark.parametrize("family", FAMILIES)
def test_install_changes_neither_bits_nor_types(family):
    def run():
        out = caller(other(family))(tokens(4), use_cache=True)
        return out.logits.tolist(), type(out.past_key_values)

    before = run()
    kvcompat.install()
    assert run() == before


@pytest.mark.skipif(RELEASE < (4, 57), reason="earlier releases do not trace whole on this torch")
def test_install_leaves_the_graph_whole(installed):
    model = other("gemma")
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    close(compiled(tokens(4), use_cache=False).logits, model(tokens(4)).logits)
