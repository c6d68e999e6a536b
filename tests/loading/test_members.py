"""What old files read from configs, and call on `PreTrainedModel`."""

import copy
import json
import pickle

import pytest
import torch
import transformers

import kvcompat
from tests.support.models import RELEASE, config_for, tokens
from tests.support.other_models import seeded

LOWEST = torch.finfo(torch.float32).min


def test_old_config_has_the_old_defaults_and_keeps_what_it_is_given(hub):
    config = hub.HubConfig(use_cache=False, num_beams=3)
    assert (config.pad_token_id, config.is_decoder, config.tie_word_embeddings, config.torchscript) == (
        None,
        False,
        True,
        False,
    )
    assert (config.use_cache, config.num_beams, config.max_length) == (False, 3, 20)
    assert hub.HubLM(config).generation_config.num_beams == 3


@pytest.mark.parametrize("scaling", [None, {"type": "linear", "factor": 2.0}])
def test_old_config_keeps_its_rope_settings_as_they_are(hub, tmp_path, scaling):
    hub.HubConfig(rope_scaling=copy.copy(scaling)).save_pretrained(tmp_path)
    saved = json.loads((tmp_path / "config.json").read_text())
    assert {name for name in saved if "rope" in name} == {"rope_theta", "rope_scaling"}
    config = pickle.loads(pickle.dumps(hub.HubConfig.from_pretrained(tmp_path, rope_theta=7.0)))
    assert (config.rope_scaling, config.rope_theta) == (scaling, 7.0)


@pytest.mark.skipif(RELEASE < (4, 43), reason="the table came with this release")
@pytest.mark.parametrize(("kind", "stretch"), [("default", 1), ("linear", 2)])
def test_rope_functions_read_an_old_config(hub, kind, stretch):
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS, rope_config_validation

    sizes = {"hidden_size": 32, "num_attention_heads": 4, "max_position_embeddings": 64}
    config = hub.HubConfig(rope_scaling={"rope_type": kind, "factor": 2.0}, **sizes)
    rope_config_validation(config)
    rates, amplitude = ROPE_INIT_FUNCTIONS[kind](config, "cpu")
    torch.testing.assert_close(rates, 500.0 ** -(torch.arange(4) / 4) / stretch)
    assert amplitude == 1


def test_subclass_without_a_constructor_runs_its_parents(hub):
    class Config(hub.HubConfig):
        model_type = "hub_llava"

    assert (Config(depth=5).width, Config(depth=5).depth) == (32, 5)


def test_stock_config_answers_old_code_but_not_probes():
    probed = hasattr(config_for(), "torchscript"), config_for().to_dict()
    kvcompat.install()
    assert (hasattr(config_for(), "torchscript"), config_for().to_dict()) == probed
    assert config_for().torchscript is False
    assert config_for().max_length == 20


@pytest.mark.skipif(RELEASE < (4, 38), reason="Gemma came later")
def test_stock_config_outside_the_bridge_has_the_old_rope_settings():
    kvcompat.install(written_for="4.47")
    config = transformers.GemmaConfig(rope_theta=500.0)
    assert config.rope_theta == 500.0
    assert getattr(config, "rope_scaling", None) is None


def test_extended_masks(hub):
    model, mask = hub.HubLM(hub.HubConfig()), torch.tensor([[0, 1, 1]])
    assert model.get_extended_attention_mask(mask, (1, 3), mask.device).tolist() == [[[[LOWEST, 0, 0]]]]
    assert model.invert_attention_mask(mask).tolist() == [[[[LOWEST, 0, 0]]]]
    model.config.is_decoder = True
    causal = model.get_extended_attention_mask(mask, (1, 2), device=mask.device)
    assert causal.tolist() == [[[[LOWEST, 0, LOWEST], [LOWEST, 0, 0]]]]


def test_head_masks(hub):
    model = hub.HubLM(hub.HubConfig())
    assert model.get_head_mask(torch.ones(4), 2).shape == (2, 1, 4, 1, 1)
    assert model.get_head_mask(torch.eye(2), 2)[1].flatten().tolist() == [0, 1]


def test_old_checkpointing_switch(hub):
    model = hub.HubLM(hub.HubConfig())
    model.gradient_checkpointing_enable()
    assert model.blocks[0].gradient_checkpointing is True


@pytest.mark.skipif(RELEASE < (5, 24), reason="the keyword was renamed in this release")
def test_renamed_cache_keyword_reaches_an_old_forward(hub):
    model, ids = seeded(hub.HubLM(hub.HubConfig())), tokens(5)
    cache = model(ids[:, :4], use_cache=True).past_key_values
    step = model(ids[:, 4:], cache=cache, attention_mask=torch.ones_like(ids))
    torch.testing.assert_close(step.logits, model(ids).logits[:, 4:])


@pytest.mark.skipif(RELEASE < (4, 52), reason="auto_docstring came with this release")
def test_auto_docstring_is_quiet_about_old_arguments(hub, capsys):
    class Model(hub.HubPreTrainedModel):
        @transformers.utils.auto_docstring
        def forward(self, input_ids, long_gone=None):
            return input_ids

    assert Model(hub.HubConfig())(3) == 3
    assert capsys.readouterr().out == ""
