"""Copying and saving a bridged model. What users saved with an earlier kvcompat still opens."""

import copy
import io
import json
import lzma
import pickle
from pathlib import Path

import pytest
import torch
import transformers

import kvcompat
from tests.support import conventions
from tests.support.models import (
    FAMILIES,
    close,
    count_inputs,
    fed,
    generate,
    old_code,
    padded,
    recompute,
    tiny,
    tokens,
)
from tests.support.recorded import check, compare

STORED = Path(__file__).with_name("stored")
MODELS = STORED / f"models-0.3-on-{transformers.__version__}.pt.xz"


@pytest.mark.skipif(not MODELS.exists(), reason="a pickled model opens only on the transformers that wrote it")
def test_whole_models_of_0_3(installed):
    """Each was patched, and had generated with and without beams, so that it carries its links."""
    for fixture in ("heavy_hitter", "position_shift", "tuple_outer"):
        old_code(fixture)
    models = torch.load(io.BytesIO(lzma.decompress(MODELS.read_bytes())), weights_only=False)
    for name in ("heavy_hitter", "shift_neox", "shift_falcon"):
        check(models[name], f"{name}-left_padded")
    assert generate(models["stock"], tokens(8), 4).equal(recompute(tiny(), tokens(8), 4))
    recorded = json.loads(conventions.METHODS["tuple layer"].recording.read_text())
    compare(
        conventions.observe(models["tuple layer"], conventions.left_padded), recorded["tuple layer/llama/left_padded"]
    )
    assert generate(models["stock"], padded(), num_beams=2).equal(generate(tiny(), padded(), num_beams=2))


def test_a_copy_runs_its_own_weights(heavy):
    generate(heavy, tokens(4), 1)
    fed(heavy).clear()
    clone = copy.deepcopy(heavy)
    for weight in heavy.parameters():
        weight.zero_()
    check(clone, "heavy_hitter-left_padded")
    assert fed(heavy) == []


def test_a_pickled_model_brings_the_bridge_with_it(heavy):
    generate(heavy, tokens(4), 1)
    fed(heavy).clear()
    stored = pickle.dumps(heavy)
    kvcompat.uninstall()
    check(pickle.loads(stored), "heavy_hitter-left_padded")


@pytest.mark.parametrize("family", FAMILIES)
def test_a_stock_model_can_be_unpickled(family):
    wanted, stored = tiny(family)(tokens(4)).logits, pickle.dumps(tiny(family))
    kvcompat.install()
    assert torch.equal(pickle.loads(stored)(tokens(4)).logits, wanted)
    assert torch.equal(pickle.loads(pickle.dumps(kvcompat.patch(tiny(family))))(tokens(4)).logits, wanted)


def test_the_classes_that_a_pickled_model_names_stay_where_they_are():
    """Models that were saved whole hold these paths."""
    for module, names in {
        "bridge.attention": "AttentionLink",
        "bridge.families.falcon": "FalconRotaryEmbedding",
        "bridge.families.gpt_neox": "GPTNeoXRotaryEmbedding",
        "bridge.layer": "LayerLink",
        "bridge.links": "CheckpointLink",
        "bridge.state": "Bridged",
        "generation.links": (
            "DefaultCacheLink PreparationLink ProcessorsLink ReorderDispatchLink ReorderLink UpdateLink"
        ),
        "helpers.rotary": "RotaryTable",
        "legacy.rope": "Rope",
        "legacy.rotary": "RotaryEmbedding",
    }.items():
        for name in names.split():
            assert pickle.loads(f"ckvcompat.{module}\n{name}\n.".encode()).__name__ == name


@pytest.mark.parametrize("family", ["llama", "gpt_neox", "falcon"])
def test_save_pretrained_writes_the_stock_files(family, tmp_path):
    tiny(family).save_pretrained(tmp_path / "stock")
    model = kvcompat.patch(old_code("position_shift").convert(tiny(family)))
    generate(model, tokens(4))
    model.save_pretrained(tmp_path / "bridged")
    assert list(model.state_dict()) == list(tiny(family).state_dict())
    assert (tmp_path / "bridged/config.json").read_text() == (tmp_path / "stock/config.json").read_text()
    kvcompat.uninstall()
    ours, stock = (transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name) for name in ("bridged", "stock"))
    assert torch.equal(ours(tokens(4)).logits, stock(tokens(4)).logits)


def test_cache_saved_by_the_first_release_opens(shifted):
    """The file holds `shifted(tokens(8)[:, :5]).past_key_values`."""
    past = torch.load(STORED / "cache-0.1.pt", weights_only=True)
    close(shifted(tokens(8)[:, 5:], past_key_values=past).logits, tiny()(tokens(8)).logits[:, 5:])


def test_cache_saved_with_its_tokens_opens():
    """The file holds the cache of three tokens generated after `padded()`."""
    model, new = kvcompat.patch(tiny()), tokens(2, 2, rows=2)
    past = torch.load(STORED / "cache-0.2.pt", weights_only=True)
    history, counts = torch.cat([generate(tiny(), padded(), 3), new], dim=1), count_inputs(model)
    assert torch.equal(generate(model, new, 3, past_key_values=past), generate(tiny(), history, 3)[:, -5:])
    assert counts == [3, 1, 1]
