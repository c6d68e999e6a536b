"""install and patch do no harm, and can be undone."""

import subprocess
import sys
import warnings

import pytest
import torch
import transformers
from transformers.models.llama import modeling_llama

import kvcompat
from kvcompat.bridge.families import family_named
from kvcompat.host import version
from tests.support.models import FAMILIES, RELEASE, generate, old_code, padded, tiny, tokens


def test_import_loads_nothing_heavy():
    code = "import sys, kvcompat; print(*{'torch', 'transformers'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.strip() == ""


@pytest.mark.parametrize("family", FAMILIES)
def test_stock_models_give_the_same_bits_and_types(family):
    def run():
        out = tiny(family)(padded(), attention_mask=(padded() != 0).long())
        return out.logits.tolist(), type(out.past_key_values), generate(tiny(family), padded(), num_beams=2).tolist()

    before = run()
    kvcompat.install()
    assert run() == before


@pytest.mark.skipif(RELEASE < (4, 56), reason="the helpers need this release")
def test_migrated_attention_is_left_alone():
    from kvcompat.helpers import read_layer

    def forward(self, hidden_states, attention_mask=None, **kwargs):
        past_key_value = read_layer(kwargs.get("cache", kwargs.get("past_key_values")), self.layer_idx)
        lengths.append(0 if past_key_value is None else past_key_value[0].shape[2])
        return modeling_llama.LlamaAttention.forward(self, hidden_states, attention_mask=attention_mask, **kwargs)

    model, lengths = tiny(), []
    model.model.layers[0].self_attn.forward = forward.__get__(model.model.layers[0].self_attn)
    kvcompat.patch(model, written_for="4.33")
    assert torch.equal(generate(model, tokens(4), 3), generate(tiny(), tokens(4), 3))
    assert lengths == [0, 4, 5]
    assert "not translated" in kvcompat.explain(model)


def test_wrappers_written_for_the_host_are_left_alone(installed):
    model, keywords = tiny(), []
    stock = model.model.layers[0].self_attn.forward
    model.model.layers[0].self_attn.forward = lambda *args, **kwargs: keywords.extend(kwargs) or stock(*args, **kwargs)
    assert torch.equal(kvcompat.patch(model)(tokens(4)).logits, tiny()(tokens(4)).logits)
    assert (
        "past_key_value" if version.RELEASE < (4, 56) else "past_key_values" if version.RELEASE < (5, 24) else "cache"
    ) in keywords


def everything():
    modules = [family_named(name).modeling for name in (*FAMILIES, "bloom", "gptj")]
    classes = [value for module in modules for value in vars(module).values() if isinstance(value, type)]
    owners = [*modules, *classes, transformers.GenerationMixin, transformers.AutoModelForCausalLM]
    return [(type(owner.__name__), dict(vars(owner))) for owner in owners]


def test_install_is_idempotent_and_reversible():
    before, release = everything(), transformers.__version__
    kvcompat.install()
    once = everything()
    kvcompat.install("4.33")
    assert everything() == once != before
    assert transformers.__version__ == release
    kvcompat.uninstall()
    assert everything() == before


def test_with_block_restores_the_state_before_it():
    before = everything()
    with kvcompat.install():
        with kvcompat.install(written_for="4.33"):
            assert "the caller: 4.33 (written_for)" in kvcompat.explain(tiny())
        assert "the caller: current (no date and no evidence)" in kvcompat.explain(tiny())
        assert everything() != before
    assert everything() == before


def test_patch_is_idempotent_and_reversible():
    model = tiny()
    members, cache_type = [set(vars(module)) for module in model.modules()], type(model(tokens(3)).past_key_values)
    assert kvcompat.patch(kvcompat.patch(model)) is model
    generate(model, tokens(3), output_attentions=True)
    assert kvcompat.unpatch(model) is model
    assert [set(vars(module)) for module in model.modules()] == members
    assert type(model(tokens(3)).past_key_values) is cache_type


def test_written_for_loads_float32(tmp_path):
    tiny().bfloat16().save_pretrained(tmp_path)
    kvcompat.install()
    load = transformers.AutoModelForCausalLM.from_pretrained
    assert load(tmp_path).dtype == (torch.bfloat16 if RELEASE >= (5, 0) else torch.float32)
    assert ("float32" in kvcompat.explain(load(tmp_path))) == (RELEASE >= (5, 0))
    kvcompat.install(written_for="4.33")
    assert load(tmp_path).dtype == torch.float32
    saved = transformers.AutoConfig.from_pretrained(tmp_path)
    assert transformers.AutoModelForCausalLM.from_config(saved).dtype == torch.float32
    assert load(tmp_path, torch_dtype=torch.float16).dtype == torch.float16
    assert load(tmp_path, torch_dtype="auto").dtype == torch.bfloat16


def test_explain_names_each_run_of_layers(installed):
    report = kvcompat.explain(old_code("heavy_hitter").convert(tiny(), layers=[0, 1]))
    assert "layers 0-1: HeavyHitterAttention.forward, tuple convention" in report
    assert "layer 2: stock attention" in report
    assert "bridged: no" in kvcompat.explain(tiny())


def test_unknown_newer_release_is_tried_with_one_warning(monkeypatch):
    monkeypatch.setattr(version, "NEWEST", (4, 0))
    version.check_supported.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        kvcompat.install()
        kvcompat.patch(tiny())
    assert ["newer than" in str(w.message) for w in caught if w.category is kvcompat.CompatWarning] == [True]


def test_release_that_renamed_the_cache_is_refused_and_left_whole(monkeypatch):
    def forward(self, input_ids=None, memory=None):
        raise AssertionError

    renamed = type(forward)(forward.__code__, vars(modeling_llama))
    monkeypatch.setattr(modeling_llama.LlamaModel, "forward", renamed)
    before = everything()
    with pytest.raises(kvcompat.CompatError, match="does not know"):
        kvcompat.install()
    assert everything() == before


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        ("PreTrainedModel", "__init__"),
        ("PreTrainedModel", "from_pretrained"),
        ("GenerationMixin", "generate"),
        ("LlamaModel", "forward"),
    ],
)
def test_a_function_gets_one_wrapper(owner, name, installed):
    function, homes = getattr(getattr(transformers, owner), name), []
    while function is not None:
        if function.__globals__["__name__"] != "kvcompat.legacy.aliases":  # which stands for a wrapper of the host's
            homes.append(function.__globals__["__name__"].partition(".")[0])
        function = getattr(function, "__wrapped__", None)
    assert homes.count("kvcompat") == 1
