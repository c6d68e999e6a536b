"""A family is known by its structure, also if no table has heard of it."""

import importlib
import inspect
import sys

import pytest
import torch
import transformers
from transformers.models.llama import modeling_llama

import kvcompat
from kvcompat.bridge.families import family_named
from kvcompat.history.families import past_of
from tests.support.models import FAMILIES, RELEASE, config_for, generate, old_code, padded, tiny


@pytest.mark.parametrize("name", [*FAMILIES, "bloom", "gptj"])
def test_the_table_agrees_with_the_host(name):
    read, recorded = family_named(name).facts, past_of(name).at(RELEASE)
    conventions = "attention()", "layer()", "passed", "results", "present", "takes_cache", "returns_cache", "bare_layer"
    assert [read.get(key) for key in conventions] == [recorded.get(key) for key in conventions]


def test_a_family_that_is_added_later(tmp_path, monkeypatch):
    source = inspect.getsource(modeling_llama).replace("from .configuration", "from ..llama.configuration")
    (tmp_path / "vicugna").mkdir()
    (tmp_path / "vicugna" / "modeling_vicugna.py").write_text(source.replace("LlamaAttention", "VicugnaAttention"))
    monkeypatch.setattr(transformers.models, "__path__", [*transformers.models.__path__, str(tmp_path)])
    monkeypatch.setattr(
        sys.modules["transformers.models"].__spec__, "submodule_search_locations", transformers.models.__path__
    )
    kvcompat.install("4.33")
    model = (
        importlib.import_module("transformers.models.vicugna.modeling_vicugna").LlamaForCausalLM(config_for()).eval()
    )
    model.load_state_dict(tiny().state_dict())
    convert = old_code("after_stock").convert
    wanted = generate(convert(tiny()), padded())
    assert torch.equal(generate(convert(model), padded()), wanted)
    assert model.model.layers[0].self_attn.fed == [10, 1, 1, 1, 1, 1]
    assert not torch.equal(wanted, generate(tiny(), padded()))
