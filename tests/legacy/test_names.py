"""What old code expects to find."""

import inspect

import pytest
import torch
import transformers
from transformers.models.llama import modeling_llama

import kvcompat
from kvcompat.ops import masks
from tests.support import scenarios
from tests.support.models import RELEASE, close, config_for, tiny, tokens
from tests.support.old_helpers import HELPERS, PADDING, STATES, measure
from tests.support.recorded import EXPECTED, compare

ON_OWN_RELEASE = transformers.__version__ == scenarios.OWN_RELEASE


@pytest.mark.parametrize("install", [True, False] if ON_OWN_RELEASE else [True])
@pytest.mark.parametrize("helper", HELPERS)
def test_helper_gives_its_recorded_result(helper, install):
    if install:
        kvcompat.install(written_for="4.33")
    compare(measure(helper), EXPECTED[helper])


@pytest.mark.skipif(RELEASE < (4, 35), reason="such code does not run here")
def test_tables_are_flat_for_code_written_after_4_34():
    kvcompat.install(written_for="4.35")
    assert modeling_llama.LlamaRotaryEmbedding(4)(STATES, seq_len=3)[0].shape == (3, 4)


@pytest.mark.parametrize("window", [None, 2])
@pytest.mark.parametrize("padding", [None, PADDING[:, [0, 0, 1, 2]]])
def test_4d_builders_hide_the_future_and_the_padding(padding, window, installed):
    from transformers import modeling_attn_mask_utils as home

    arguments = padding, (2, 3), torch.zeros(2, 3, 8), 1
    age = torch.arange(1, 4)[:, None] - torch.arange(4)
    visible = ((age >= 0) & (age < (window or 9))).expand(2, 1, 3, 4)
    visible = visible if padding is None else visible & padding.bool()[:, None, None]
    assert torch.equal(masks.prepare_4d_causal_attention_mask(*arguments, window) == 0, visible)
    assert inspect.unwrap(modeling_llama._prepare_4d_causal_attention_mask) is inspect.unwrap(
        home._prepare_4d_causal_attention_mask
    )
    if window is None:
        assert torch.equal(home._prepare_4d_causal_attention_mask(*arguments) == 0, visible)
        options = {"cache_position": torch.arange(1, 4), "batch_size": 2, "min_dtype": torch.finfo().min}
        build = modeling_llama._prepare_4d_causal_attention_mask_with_cache_position
        assert torch.equal(build(padding, 3, 4, torch.float32, "cpu", **options) == 0, visible)


def test_rope_settings_read_and_write_as_they_did():
    kvcompat.install(written_for="4.47")
    config = config_for()
    assert (config.rope_theta, config.rope_scaling) == (500.0, None)
    config.rope_scaling = None
    config.rope_theta = 60.0
    config.update({"rope_theta": config.rope_theta + 10})
    config.rope_scaling = {"type": "linear", "factor": 2.0}
    config.rope_scaling["factor"] = 4.0
    assert (config.rope_scaling["type"], config.rope_scaling["factor"], config.rope_theta) == ("linear", 4.0, 70.0)
    wanted = tiny(rope_theta=70.0, rope_scaling={"type": "linear", "factor": 4.0})
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.load_state_dict(wanted.state_dict())
    close(model(tokens(9)).logits, wanted(tokens(9)).logits)


@pytest.mark.skipif(RELEASE < (5, 0), reason="the meaning has not changed")
def test_code_written_for_the_host_keeps_its_meaning(installed, tmp_path):
    script = tmp_path / "modern.py"
    script.write_text("found = config.rope_scaling is config.rope_parameters")
    scope = {"config": config_for()}
    exec(compile(script.read_text(), script, "exec"), scope)
    assert scope["found"]
