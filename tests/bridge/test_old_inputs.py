"""Masks, caches, biases and lengths that old attention is seldom given."""

import pytest
import torch
import transformers

import kvcompat
from kvcompat import CompatError
from kvcompat.legacy.rotary import RotaryEmbedding
from tests.support.models import (
    LAYERS,
    RELEASE,
    close,
    config_for,
    fed,
    generate,
    old_code,
    padded,
    recompute,
    tiny,
    tokens,
)

DYNAMIC = {"type": "dynamic", "factor": 3.0}


def since(*release):
    return pytest.mark.skipif(release > RELEASE, reason="the code is for a later release")


def test_a_four_dimensional_mask_reaches_old_attention(shifted):
    ids, flat = tokens(6), torch.tensor([[1, 1, 0, 1, 1, 1]])
    visible = (torch.ones(6, 6).tril() * flat).bool()[None, None]
    for mask in (visible, visible.float(), torch.where(visible, 0, -1e9)):
        close(shifted(ids, attention_mask=mask).logits, tiny()(ids, attention_mask=flat).logits)
    with pytest.raises(CompatError, match="covers 5 tokens"):
        shifted(ids, attention_mask=visible[..., :5])


@since(4, 47)
def test_falcon_with_alibi(installed):
    model, ids = old_code("cache_position").convert(tiny("falcon", "sdpa", alibi=True)), padded()
    kvcompat.uninstall()
    wanted = tiny("falcon", "sdpa", alibi=True)(ids, attention_mask=(ids != 0).long()).logits
    close(kvcompat.patch(model)(ids, attention_mask=(ids != 0).long()).logits[ids != 0], wanted[ids != 0])
    assert fed(model) == [10]


@since(4, 56)
def test_a_cache_with_sliding_layers_keeps_all_for_code_that_predates_them(installed):
    model = old_code("cache_position").convert(tiny("mistral", sliding_window=4))
    cache = transformers.DynamicCache(config=model.config)
    assert generate(model, tokens(8), past_key_values=cache).equal(generate(model, tokens(8)))
    assert [keys.shape[2] for keys in cache.key_cache] == [13] * LAYERS


OLD_ORDERS = {
    "gpt2": lambda mask, past: (past, mask),
    "gpt_neox": lambda mask, past: (mask, None, None, None, past),
    "opt": lambda mask, past: (mask, None, past),
}


@pytest.mark.parametrize("family", OLD_ORDERS)
def test_a_cache_that_was_filled_by_position_remembers_its_tokens(family):
    model, ids, past = kvcompat.patch(tiny(family), written_for="4.33"), tokens(10), None
    for start, stop in ((0, 5), (5, 8)):
        past = model(
            ids[:, start:stop], *OLD_ORDERS[family](torch.ones(1, stop, dtype=torch.long), past)
        ).past_key_values
    assert generate(model, ids, past_key_values=past).equal(recompute(tiny(family), ids))


@pytest.mark.parametrize(("written_for", "lengths"), [("4.40", (20, 12, 12)), ("4.44", (20, 20, 4))])
def test_dynamic_rope_after_a_longer_sequence(written_for, lengths):
    """Up to 4.42 it kept the frequencies of the last long sequence; then of the longest, until a short one came."""
    kvcompat.install(written_for)
    x, positions = torch.zeros(1), lambda length: torch.arange(length)[None]

    def build():
        return RotaryEmbedding.from_config(config_for(max_position_embeddings=8, rope_scaling=DYNAMIC))

    rotary = build()
    for length, stretched in zip((20, 12, 4), lengths, strict=True):
        close(rotary(x, positions(length))[0], build()(x, positions(stretched))[0][:, :length])


@since(4, 47)
def test_eager_falcon_adds_alibi_as_its_own_release_did(installed):
    """Recorded on 4.47.1, whose eager attention added the bias on top of the mask's."""
    model = old_code("cache_position").convert(tiny("falcon", "eager", alibi=True))
    close(model(tokens(4)).logits[0].amax(-1), torch.tensor([4.43323, 3.93144, 3.30858, 3.77227]))
