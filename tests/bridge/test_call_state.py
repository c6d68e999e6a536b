"""One call leaves nothing behind for another, in a thread or after an error."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

from tests.support.models import RELEASE, generate, padded, recompute, tiny, tokens


def test_positions_that_old_code_overwrites_are_private(shifted):
    positions = torch.tensor([[40]])
    shifted(tokens(1), position_ids=positions, past_key_values=shifted(tokens(4)).past_key_values)
    assert positions.item() == 40


def test_two_threads_interleaved_layer_by_layer(shifted):
    prompts, meeting = [padded(), tokens(5, 1)], threading.Barrier(2, timeout=60)
    wanted = [generate(tiny(), ids).tolist() for ids in prompts]

    def wait_for_the_other(*_):
        meeting.wait()

    for layer in shifted.model.layers:
        layer.self_attn.register_forward_pre_hook(wait_for_the_other)
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda ids: generate(shifted, ids).tolist(), prompts)) == wanted


@pytest.mark.parametrize("interruption", [ZeroDivisionError, KeyboardInterrupt])
def test_a_call_after_an_exception(interruption, shifted):
    def fail(*_):
        raise interruption

    ids = tokens(9)
    cache = transformers.DynamicCache() if RELEASE >= (4, 36) else None
    cache = shifted(ids[:, :5], past_key_values=cache).past_key_values
    with shifted.model.layers[1].self_attn.register_forward_hook(fail):
        with pytest.raises(interruption):
            shifted(ids[:, 5:], past_key_values=cache)
        with pytest.raises(interruption):
            generate(shifted, ids, past_key_values=cache)
    assert torch.equal(generate(shifted, ids, past_key_values=cache), recompute(tiny(), ids))
