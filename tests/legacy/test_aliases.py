"""The old names that later releases only tolerate. The `future` environment runs these on a host that has none."""

import dataclasses
import importlib
import inspect
import itertools
import logging

import pytest
import torch
import transformers
from transformers.modeling_outputs import CausalLMOutputWithPast

import kvcompat
from kvcompat.legacy import mask_converter
from tests.support.models import RELEASE, close, config_for, generate, old_code, tiny, tokens

renamed = pytest.mark.skipif(RELEASE < (5, 24), reason="the host still says past_key_values")


@pytest.fixture
def complaints(recwarn, caplog, monkeypatch):
    """What transformers has said of the old name so far."""
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    logging.Logger.warning_once.cache_clear()
    return lambda: [it for it in (*(str(it.message) for it in recwarn), *caplog.messages) if "past_key_values" in it]


@renamed
@pytest.mark.parametrize("built_first", [True, False])
@pytest.mark.parametrize("family", ["llama", "gemma2", "lfm2", "t5"])
def test_any_model_continues_from_the_old_keyword(family, built_first, complaints):
    if not built_first:
        kvcompat.install()
    model, ids = old_code("current").build(family), tokens(6)
    kvcompat.install()

    def call(ids, **more):
        inputs = {"input_ids": tokens(4, 1), "decoder_input_ids": ids} if family == "t5" else {"input_ids": ids}
        return model.forward(**inputs, use_cache=True, **more)

    continued = call(ids[:, 5:], past_key_values=call(ids[:, :5]).past_key_values)
    close(continued.logits, call(ids).logits[:, 5:])
    assert not complaints()


@renamed
def test_a_recurrent_model_takes_cache_params(installed):
    config = transformers.MambaConfig(vocab_size=61, hidden_size=16, num_hidden_layers=2, state_size=4)
    model, ids = transformers.MambaForCausalLM(config).eval(), tokens(6)
    continued = model(ids[:, 5:], cache_params=model(ids[:, :5], use_cache=True).cache_params, use_cache=True)
    close(continued.logits, model(ids).logits[:, 5:])


@renamed
def test_old_code_meets_no_deprecation(complaints):
    kvcompat.install("4.33")
    model = old_code("heavy_hitter").convert(tiny())
    first = generate(model, tokens(6), return_dict_in_generate=True)
    assert len(model(tokens(1), past_key_values=first["past_key_values"]).past_key_values) == 3
    assert not complaints()


@renamed
def test_two_caches_are_refused(installed):
    model = tiny()
    one, other = (model(tokens(3), use_cache=True).cache for _ in range(2))
    with pytest.raises(TypeError, match="two caches"):
        model.model.layers[0].self_attn.forward.__wrapped__(cache=one, past_key_values=other)


@renamed
@pytest.mark.parametrize("kind", ["stock", "subclass", "own_field"])
def test_outputs(kind, installed, complaints):
    @dataclasses.dataclass
    class Subclass(CausalLMOutputWithPast):
        rewards: object = None

    @dataclasses.dataclass
    class OwnField(transformers.utils.ModelOutput):
        logits: object = None
        past_key_values: object = None

    cls = {"stock": CausalLMOutputWithPast, "subclass": Subclass, "own_field": OwnField}[kind]
    output = cls(logits=torch.ones(1), past_key_values="first")
    assert (output.past_key_values, output["past_key_values"], output.get("past_key_values")) == ("first",) * 3
    output.past_key_values = "second"
    assert output[1] == "second"
    output["past_key_values"] = "third"
    assert (len(output), output.past_key_values, "past_key_values" in output) == (2, "third", True)
    assert "past_key_values" not in cls(logits=torch.ones(1))
    assert not hasattr(transformers.modeling_outputs.BaseModelOutput(torch.ones(1)), "past_key_values")
    assert not complaints()


@renamed
@pytest.mark.parametrize("home", ["masking_utils", "models.bart.modeling_bart"])
def test_mask_builders_list_and_take_the_old_keyword(home, complaints):
    module = importlib.import_module(f"transformers.{home}")
    kvcompat.install()
    model = tiny(backend="eager")
    given = {"config": model.config, "inputs_embeds": torch.zeros(1, 2, 32), "attention_mask": None}
    given["past_key_values"] = model(tokens(3), use_cache=True).cache
    listed = inspect.signature(module.create_causal_mask).parameters
    assert module.create_causal_mask(**{name: given[name] for name in given if name in listed}).shape == (1, 1, 2, 5)
    assert not complaints()


@pytest.mark.skipif(RELEASE < (5, 0), reason="nothing of this is deprecated yet")
def test_members_that_are_announced_for_removal(installed):
    from transformers.configuration_utils import layer_type_validation
    from transformers.modeling_rope_utils import rope_config_validation

    model, config = tiny(), config_for()
    model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    assert (model.is_gradient_checkpointing, model.model.layers[0].gradient_checkpointing) == (True, True)
    model.gradient_checkpointing_disable()
    assert not model.is_gradient_checkpointing
    config.torch_dtype, config.rope_scaling = torch.float16, {"type": "linear", "factor": 2.0}
    assert (config.use_return_dict, config.dtype, config.rope_parameters["factor"]) == (True, torch.float16, 2.0)
    config.rope_parameters = {"rope_type": "linear", "rope_theta": 500.0}
    with pytest.raises(KeyError, match="factor"):
        rope_config_validation(config)
    with pytest.raises(ValueError, match="layer"):
        layer_type_validation(["full_attention"], 2)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.skipif(RELEASE < (4, 48), reason="the module was still changing")
def test_our_mask_converter_agrees_with_the_hosts():
    hosts = pytest.importorskip("transformers.modeling_attn_mask_utils")
    for queries, past, window, kind in itertools.product((1, 4), (0, 3), (None, 2, 9), ("none", "ones", "pad", "4d")):
        flat, embeddings = torch.ones(2, past + queries), torch.zeros(2, queries, 8)
        flat[1, :2] = kind == "ones"
        mask = {"none": None, "4d": flat[:, None, None].expand(2, 1, queries, -1)}.get(kind, flat)

        def results(home, mask=mask, flat=flat, rest=((2, queries), embeddings, past, window)):
            padding = home._prepare_4d_causal_attention_mask(flat, *rest)
            return (
                home._prepare_4d_causal_attention_mask(mask, *rest),
                home._prepare_4d_causal_attention_mask_for_sdpa(mask, *rest),
                home._prepare_4d_attention_mask_for_sdpa(flat, torch.float16, 3),
                home.AttentionMaskConverter(False).to_4d(flat, 2, torch.float32),
                home.AttentionMaskConverter._unmask_unattended(padding, torch.finfo().min),
            )

        torch.testing.assert_close(results(mask_converter), results(hosts), atol=0, rtol=0)
