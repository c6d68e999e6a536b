"""A loaded old model is the model that was saved."""

import shutil
import sys

import pytest
import torch
import transformers

import kvcompat
from tests.support.models import FIXTURES, RELEASE, generate, padded, tiny, tokens
from tests.support.other_models import checkpoint, seeded, watched

CLASSES = ["HubLM", "NoPostInit", "InitWeightsOnly", "TiesItself"]
# 4.51 to 4.57 cannot load any model, stock or not, from its head alone.
LEFT_OUT = [(), ("lm_head.weight",)] + ([] if (4, 51) <= RELEASE < (5, 0) else [("tokens.weight",)])


def built(hub, name="HubLM", **settings):
    model = getattr(hub, name)(hub.HubConfig(**settings))
    model.tie_weights()
    return seeded(model)


def same_logits(one, other):
    return torch.equal(one(tokens(7)).logits, other(tokens(7)).logits)


@pytest.mark.parametrize("without", LEFT_OUT)
@pytest.mark.parametrize("name", CLASSES)
def test_round_trip_keeps_weights_buffers_and_ties(hub, tmp_path, name, without):
    saved = built(hub, name)
    model, report = type(saved).from_pretrained(checkpoint(saved, tmp_path, without), output_loading_info=True)
    assert same_logits(model, saved)
    assert model.lm_head.weight is model.tokens.weight
    assert (model.blocks[0].mix.weight is model.blocks[1].mix.weight) == (name == "TiesItself")
    assert RELEASE < (5, 0) or not report["missing_keys"]


@pytest.mark.parametrize("name", ["HubLM", "NoPostInit"])
def test_loaded_model_can_be_saved_again(hub, tmp_path, name):
    saved = built(hub, name, use_cache=False)
    type(saved).from_pretrained(checkpoint(saved, tmp_path)).save_pretrained(tmp_path / "again")
    model = type(saved).from_pretrained(tmp_path / "again")
    assert same_logits(model, saved)
    assert model.config.use_cache is False


def test_constructor_ties_by_default_and_not_when_told(hub, tmp_path):
    model = hub.HubLM(hub.HubConfig())
    assert model.lm_head.weight is model.tokens.weight
    saved = built(hub, tie_word_embeddings=False)
    model = hub.HubLM.from_pretrained(checkpoint(saved, tmp_path))
    assert same_logits(model, saved)
    assert not torch.equal(model.lm_head.weight, model.tokens.weight)


def test_head_that_was_never_an_output_embedding_keeps_its_weights(hub, tmp_path):
    saved = seeded(hub.UndeclaredHead(hub.HubConfig()))
    model = hub.UndeclaredHead.from_pretrained(checkpoint(saved, tmp_path))
    assert torch.equal(model.lm_head.weight, saved.lm_head.weight)
    assert torch.equal(model.embed_tokens.weight, saved.embed_tokens.weight)


@pytest.mark.skipif(RELEASE < (4, 54), reason="such a head was left untied")
def test_such_a_head_is_tied_if_the_checkpoint_lacks_it(hub, tmp_path):
    saved = seeded(hub.UndeclaredHead(hub.HubConfig()))
    model = hub.UndeclaredHead.from_pretrained(checkpoint(saved, tmp_path, ["lm_head.weight"]))
    assert torch.equal(model.lm_head.weight, saved.embed_tokens.weight)


def test_part_may_share_a_config_whose_backend_it_lacks(hub):
    config = hub.HubConfig()
    config._attn_implementation = "sdpa"
    assert same_logits(seeded(hub.HubLM(config)), built(hub))


def test_what_the_checkpoint_lacks_keeps_its_computed_value(hub, tmp_path):
    saved = built(hub)
    for block in saved.blocks:
        block.gain.fill_(0.5)
        block.norm.weight.fill_(1)
    model = hub.HubLM.from_pretrained(checkpoint(saved, tmp_path, ("gain", "sharpness", "norm.weight")))
    assert torch.equal(model.blocks[0].gain, saved.blocks[0].gain)
    assert model.blocks[0].sharpness == 0.3
    if RELEASE >= (5, 0):  # earlier releases initialise all of a block that lacks something
        assert same_logits(model, saved)


def test_missing_weight_is_initialised_by_the_models_own_rule(hub, tmp_path):
    model = hub.HubLM.from_pretrained(checkpoint(built(hub), tmp_path, ("1.mix.weight", "1.mix.bias")))
    assert model.blocks[1].mix.weight.std() == pytest.approx(0.02, rel=0.1)
    assert torch.equal(model.blocks[0].mix.weight, built(hub).blocks[0].mix.weight)


def test_constructor_may_load_a_part(hub, tmp_path):
    part = tiny("gpt2")
    config = hub.HubConfig(part=str(checkpoint(part, tmp_path / "part", ["lm_head.weight"])))
    whole = hub.Captioner(config)
    folder = checkpoint(whole, tmp_path / "whole", [f"language_model.{name}" for name in part.state_dict()])
    model = hub.Captioner.from_pretrained(folder)
    assert torch.equal(model.projection.weight, whole.projection.weight)
    torch.testing.assert_close(model.language_model.state_dict(), part.state_dict(), rtol=0, atol=0)


def test_loads_onto_disk_and_in_half_precision(hub, tmp_path):
    saved = built(hub)
    checkpoint(saved, tmp_path)
    places = {"tokens": "cpu", "lm_head": "cpu", "blocks.0": "cpu", "blocks.1": "disk"}
    assert same_logits(hub.HubLM.from_pretrained(tmp_path, device_map=places, offload_folder=tmp_path / "disk"), saved)
    halved = hub.HubLM.from_pretrained(tmp_path, torch_dtype=torch.bfloat16)
    assert {weight.dtype for weight in halved.parameters()} == {torch.bfloat16}


def test_resizing_keeps_the_tie(hub):
    model = built(hub)
    model.set_output_embeddings = lambda head: setattr(model, "lm_head", head)
    model.resize_token_embeddings(70)
    assert model.lm_head.weight is model.tokens.weight
    assert model(tokens(3)).logits.shape[-1] == 70


def test_old_keywords_of_from_pretrained(hub, tmp_path):
    saved = built(hub)
    model = hub.HubLM.from_pretrained(checkpoint(saved, tmp_path), resume_download=False, load_in_8bit=False)
    assert same_logits(model, saved)


@pytest.mark.parametrize("layout", ["usual", "sequence first", "three tensors", "own object"])
def test_remote_code_generates_from_its_own_layout(hub, tmp_path, monkeypatch, layout):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    monkeypatch.delitem(sys.modules, "transformers_modules", raising=False)
    saved = built(hub, layout=layout, use_cache=True)
    saved.config.auto_map = {"AutoConfig": "hub_lm.HubConfig", "AutoModelForCausalLM": "hub_lm.HubLM"}
    folder = checkpoint(saved, tmp_path / layout.replace(" ", "_"))
    shutil.copy(FIXTURES / "hub_lm.py", folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    fed = watched(model)
    for beams in (1, 3):
        wanted = generate(saved, padded(), num_beams=beams, use_cache=False)
        assert torch.equal(generate(model, padded(), num_beams=beams), wanted)
    assert fed == [10, 1, 1, 1, 1, 1] * 2


@pytest.mark.skipif(RELEASE < (4, 36), reason="Mixtral came later")
def test_checkpoint_is_not_converted_for_the_stock_class_of_its_type(hub, tmp_path):
    class Config(hub.HubConfig):
        model_type = "mixtral"

    class Model(hub.HubPreTrainedModel):
        config_class = Config

        def __init__(self, config):
            super().__init__(config)
            self.layer = torch.nn.ModuleDict({"block_sparse_moe": torch.nn.ModuleDict({"gate": torch.nn.Linear(4, 4)})})

    saved = seeded(Model(Config()))
    model = Model.from_pretrained(checkpoint(saved, tmp_path))
    assert torch.equal(model.layer.block_sparse_moe.gate.weight, saved.layer.block_sparse_moe.gate.weight)


@pytest.mark.skipif(RELEASE < (4, 47), reason="composite configs listed no parts")
def test_stock_wrapper_loads_an_old_model_within_it(hub, tmp_path, monkeypatch):
    for mapping in (transformers.CONFIG_MAPPING, transformers.MODEL_MAPPING, transformers.MODEL_FOR_CAUSAL_LM_MAPPING):
        monkeypatch.setattr(mapping, "_extra_content", {})
    transformers.AutoConfig.register("hub_lm", hub.HubConfig)
    transformers.AutoModelForCausalLM.register(hub.HubConfig, hub.HubLM)
    sizes = {
        "hidden_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 8,
        "image_size": 16,
    }
    config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(
        transformers.ViTConfig(**sizes), hub.HubConfig(hidden_size=32)
    )
    saved = seeded(transformers.VisionEncoderDecoderModel(config))
    saved.save_pretrained(tmp_path)
    assert same_logits(type(saved).from_pretrained(tmp_path).decoder, saved.decoder)


@pytest.mark.parametrize("is_subclass", [False, True])
def test_model_that_loaded_before_gets_the_same_new_head(tmp_path, is_subclass):
    class Subclass(transformers.GPT2ForTokenClassification):
        pass

    def load():
        torch.manual_seed(0)
        return (Subclass if is_subclass else Subclass.__base__).from_pretrained(tmp_path).state_dict()

    tiny("gpt2").save_pretrained(tmp_path)
    before = load()
    kvcompat.install()
    torch.testing.assert_close(load(), before, rtol=0, atol=0)


def test_type_that_transformers_has_since_taken_can_be_registered(hub, monkeypatch):
    class LlamaConfig(hub.HubConfig):
        model_type = "llama"

    class Model(hub.HubLM):
        config_class = LlamaConfig

    for mapping in (transformers.CONFIG_MAPPING, transformers.MODEL_FOR_CAUSAL_LM_MAPPING):
        monkeypatch.setattr(mapping, "_extra_content", {})
    transformers.AutoConfig.register("llama", LlamaConfig)
    transformers.AutoModelForCausalLM.register(LlamaConfig, Model)
    assert type(transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model("llama"))) is Model


@pytest.mark.skipif(RELEASE < (4, 36), reason="there was one backend")
def test_written_for_brings_back_the_default_backend():
    kvcompat.install(written_for="4.33")
    assert tiny().config._attn_implementation == "eager"
    assert tiny(backend="sdpa").config._attn_implementation == "sdpa"
    kvcompat.install(written_for="4.36")
    assert tiny().config._attn_implementation == "sdpa"
