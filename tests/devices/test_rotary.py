"""Restored rotary tensors go where buffers went. These hold on 4.33.0 without kvcompat too."""

import pytest
import torch
from transformers.models.llama import modeling_llama

import kvcompat
from tests.devices import mock, uses
from tests.support.models import close, old_code, tiny, tokens


@pytest.fixture(autouse=True)
def _dated():
    kvcompat.install("4.33")


def places(rotary):
    return [(tensor.device, tensor.dtype) for tensor in (rotary.inv_freq, rotary.cos_cached, rotary.sin_cached)]


@pytest.mark.parametrize("is_read_first", [False, True])
@pytest.mark.parametrize("device", [mock.SECOND, torch.device("meta")], ids=str)
@pytest.mark.parametrize("owner", ["attention", "old code"])
def test_they_move_and_are_cast_with_the_model(owner, device, is_read_first):
    model = tiny()
    attention = model.model.layers[0].self_attn
    if owner == "old code":
        attention.rotary_emb = modeling_llama.LlamaRotaryEmbedding(8)
    if is_read_first:
        assert places(attention.rotary_emb) == [(torch.device("cpu"), torch.float32)] * 3
    model.to(device).half()
    assert places(attention.rotary_emb) == [(device, torch.float16)] * 3


def test_loading_in_half_precision_leaves_the_frequencies_alone(tmp_path):
    tiny().save_pretrained(tmp_path)
    model = modeling_llama.LlamaForCausalLM.from_pretrained(tmp_path, torch_dtype=torch.float16)
    dtypes = [dtype for _, dtype in places(model.model.layers[0].self_attn.rotary_emb)]
    assert dtypes == [torch.float32, torch.float16, torch.float16]


def test_what_old_code_has_written_moves_too():
    rotary = modeling_llama.LlamaRotaryEmbedding(8, 16)
    halved = rotary.inv_freq.mul_(0.5).clone()
    rotary.cos_cached = rotary.cos_cached * 2
    rotary.to(mock.SECOND)
    assert places(rotary) == [(mock.SECOND, torch.float32)] * 3
    close((rotary.inv_freq.cpu(), rotary.cos_cached.cpu().max()), (halved, torch.tensor(2.0)))


class Stretched(torch.nn.Module):
    """As YaRN's patches are: built on the device of the frequencies that it replaces, and never moved."""

    def __init__(self, frequencies):
        super().__init__()
        angles = torch.outer(torch.arange(64, device=frequencies.device) / 2, frequencies).tile(2)[None, None]
        self.tables = angles.cos(), angles.sin()

    def forward(self, x, seq_len):
        return tuple(table[:, :, :seq_len] for table in self.tables)


def test_a_rotary_patch_is_built_on_each_layers_device():
    def logits(model, ids):
        for layer in model.model.layers:
            layer.self_attn.rotary_emb = Stretched(layer.self_attn.rotary_emb.inv_freq)
        return model(ids).logits.cpu()

    wanted = logits(tiny(), tokens(8))
    assert not torch.allclose(wanted, tiny()(tokens(8)).logits, atol=1e-2)
    close(logits(uses.spread(tiny()), tokens(8).to(mock.FIRST)), wanted)


def test_stock_attention_takes_positions_beyond_an_evicted_cache():
    def second_turn(model, ids):
        past = old_code("position_shift").keep_sinks_and_window(model(ids, use_cache=True).past_key_values)
        return model(ids[:, :1], past_key_values=past, position_ids=torch.full_like(ids[:, :1], 40)).logits.cpu()

    convert = old_code("after_stock").convert
    close(
        second_turn(uses.spread(convert(tiny())), tokens(20).to(mock.FIRST)), second_turn(convert(tiny()), tokens(20))
    )
