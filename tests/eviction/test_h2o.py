"""H2OCache."""

import pytest
import torch

import kvcompat
from kvcompat.eviction.attention import BLOCK
from kvcompat.eviction.h2o import H2OCache
from tests.support.eviction import CALLS, ROTARY, feed, one_layer, scaling
from tests.support.models import FAMILIES, RELEASE, close, tiny, tokens
from tests.support.papers import HeavyHitters

IDS = tokens(sum(CALLS))


def by_definition(model, ids, calls, *sizes):
    reference = HeavyHitters(model, *sizes)
    return torch.cat([reference.feed(part) for part in ids[0].split(calls)])


@pytest.mark.parametrize("rolling", [False, True])
@pytest.mark.parametrize("sizes", [(3, 4), (0, 5), (4, 0)])
def test_matches_the_definition_on_several_layers(sizes, rolling):
    model = kvcompat.patch(tiny())
    close(feed(model, H2OCache(*sizes, rolling), IDS, CALLS)[0], by_definition(model, IDS, CALLS, *sizes, rolling))


@pytest.mark.parametrize("rolling", [False, True])
def test_a_prompt_of_several_blocks(rolling):
    model, calls = kvcompat.patch(one_layer()), (BLOCK + 5, 1, 1, 1)
    ids = tokens(sum(calls))
    close(feed(model, H2OCache(6, 3, rolling), ids, calls)[0], by_definition(model, ids, calls, 6, 3, rolling))


MODELS = [(family, {}) for family in FAMILIES] + [
    ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2}),
    ("llama", scaling("linear")),
]


@pytest.mark.parametrize(("family", "settings"), MODELS)
def test_equals_the_stock_model_until_it_evicts(family, settings):
    model = tiny(family, "eager", **settings)
    wanted = model(IDS, use_cache=False).logits
    kvcompat.patch(model)
    for rolling in (False, True) if family in ROTARY else (False,):
        close(feed(model, H2OCache(20, 20, rolling), IDS, CALLS), wanted)


def test_follows_alibi():
    # Eager attention adds the bias twice on some releases.
    model = tiny("falcon", "sdpa" if RELEASE >= (4, 36) else None, alibi=True)
    wanted = model(IDS, attention_mask=torch.ones_like(IDS), use_cache=False).logits
    close(feed(kvcompat.patch(model), H2OCache(20, 20), IDS, CALLS), wanted)


def test_follows_dynamic_scaling_as_the_stock_cache_does():
    settings = {"max_position_embeddings": 8, **scaling("dynamic")}
    stock, past, wanted = tiny(**settings), None, []
    ids, calls = IDS[:, :15], (12, 1, 1, 1)
    for part in ids.split(calls, 1):
        outputs = kvcompat.patch(stock)(part, past_key_values=past, use_cache=True)
        past = outputs.past_key_values
        wanted.append(outputs.logits)
    close(feed(kvcompat.patch(tiny(**settings)), H2OCache(20, 20), ids, calls), torch.cat(wanted, 1))


@pytest.mark.skipif("mistral" not in FAMILIES, reason="it came in 4.34")
def test_keeps_to_the_models_own_window():
    model = kvcompat.patch(tiny("mistral", sliding_window=5))
    wanted = HeavyHitters(model, 0, 4)
    wanted = torch.cat([wanted.feed(token) for token in IDS[0].split(1)])
    close(feed(model, H2OCache(2, 2), IDS, CALLS)[0], wanted)
    # Rolling positions bring the heavy hitters inside it.
    close(feed(model, H2OCache(2, 2, rolling=True), IDS)[0], by_definition(model, IDS, 1, 2, 2, True))


@pytest.mark.parametrize("family", FAMILIES)
def test_keeps_the_tokens_that_the_stock_weights_choose(family):
    """With one layer, the weights over some tokens are those over all of them, made to sum to one again."""
    model, cache = kvcompat.patch(one_layer(family, "eager")), H2OCache(3, 4)
    full = model(IDS, use_cache=True, output_attentions=True)
    feed(model, cache, IDS)
    heads = cache.value_cache[0].shape[1]
    for head, weights in enumerate(full.attentions[0][0].unflatten(0, (heads, -1))):
        kept, scores = [], torch.zeros(IDS.shape[1])
        for token in range(IDS.shape[1]):
            kept.append(token)
            scores[kept] += (weights[:, token, kept] / weights[:, token, kept].sum(-1, keepdim=True)).sum(0)
            if len(kept) > 7:
                kept.remove(min(kept[:-4], key=scores.__getitem__))
        close(cache.value_cache[0][0, head], full.past_key_values[0][1][0, head, kept])


def test_takes_the_callers_positions():
    model, positions = kvcompat.patch(tiny()), torch.tensor([[0, 2, 3, 1, 5, 4]])
    wanted = model(IDS[:, :6], position_ids=positions, attention_mask=torch.ones(1, 6), use_cache=False).logits
    close(model(IDS[:, :6], position_ids=positions, past_key_values=H2OCache(3, 4)).logits, wanted)


def test_cannot_take_tokens_back():
    model, cache = kvcompat.patch(tiny()), H2OCache(3, 4)
    feed(model, cache, IDS[:, :5], 5)
    with pytest.raises(kvcompat.CompatError, match="cannot go back"):
        cache.crop(4)
    cache.crop(5)
    assert cache.seen == 5
    cache.crop(0)
    assert (cache.seen, len(cache)) == (0, 0)
