"""Models that accelerate has put partly on disk."""

import accelerate
import pytest
import torch
import transformers

import kvcompat
from tests.support.models import config_for, old_code, tiny
from tests.support.recorded import check


def dispatch(model, folder):
    torch.save(tiny().state_dict(), folder / "weights.bin")
    places = {name: "cpu" for name, _ in model.model.named_children() if name != "layers"}
    places |= {"layers.0": "cpu", "layers.1": "disk", "layers.2": "disk"}
    places = {"lm_head": "cpu", **{f"model.{name}": place for name, place in places.items()}}
    model = accelerate.load_checkpoint_and_dispatch(model, str(folder / "weights.bin"), places, offload_folder=folder)
    assert model.model.layers[1].self_attn.q_proj.weight.is_meta
    return model.eval()


def test_empty_weights_then_convert_then_disk_offload(installed, tmp_path):
    with accelerate.init_empty_weights():
        model = old_code("heavy_hitter").convert(transformers.AutoModelForCausalLM.from_config(config_for()))
    check(kvcompat.patch(dispatch(model, tmp_path)), "heavy_hitter-left_padded")


@pytest.mark.parametrize("fixture", ["position_shift", "after_stock"])
def test_disk_offload_before_install(fixture, tmp_path):
    model = old_code(fixture).convert(dispatch(tiny(), tmp_path))
    check(kvcompat.patch(model), f"{fixture.removeprefix('position_')}-left_padded")
