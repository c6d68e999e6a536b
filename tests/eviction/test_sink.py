"""SinkCache on a patched model."""

import pytest
import torch
import transformers

import kvcompat
from kvcompat.eviction.attention import BLOCK
from kvcompat.eviction.sink import SinkCache
from tests.support.eviction import CALLS, ROTARY, feed, on_what_is_kept, one_layer, scaling, skip_ahead
from tests.support.models import RELEASE, close, tiny, tokens
from tests.support.papers import Sinks

IDS = tokens(sum(CALLS))
HAS_ITS_OWN = (4, 36) <= RELEASE < (4, 53)


@pytest.mark.parametrize(("window", "sinks"), [(8, 2), (6, 0), (5, 4), (1, 0)])
def test_matches_the_definition_on_several_layers(window, sinks):
    model = kvcompat.patch(tiny())
    close(feed(model, SinkCache(window, sinks), IDS, CALLS)[0], Sinks(model, window, sinks).feed(IDS[0]))


def test_the_result_does_not_depend_on_how_the_text_is_cut():
    model, ids = kvcompat.patch(tiny()), tokens(2 * BLOCK + 9)  # longer than the model's positions, too
    wanted = feed(model, SinkCache(12, 3), ids)
    for calls in (ids.shape[1], 2, BLOCK + 1):
        close(feed(model, SinkCache(12, 3), ids, calls), wanted)


MODELS = [(family, {}) for family in ROTARY] + [
    ("llama", scaling("linear")),
    ("gpt_neox", scaling("linear")),
    ("falcon", {"multi_query": False}),
    ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2}),
]
if RELEASE >= (4, 44):
    _LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
    MODELS += [("llama", scaling("yarn")), ("llama", scaling("llama3", **_LLAMA3))]
if RELEASE >= (4, 53):
    MODELS += [("phi3", {"partial_rotary_factor": 0.5}), ("llama", {"head_dim": 16})]


@pytest.mark.parametrize(("family", "settings"), MODELS)
def test_equals_recomputing_on_what_it_keeps(family, settings):
    model = one_layer(family, **settings)
    wanted = on_what_is_kept(model, IDS)
    close(feed(kvcompat.patch(model), SinkCache(8, 2), IDS, CALLS), wanted)


def test_has_not_drifted_after_a_million_positions():
    model, cache = kvcompat.patch(tiny()), SinkCache(8, 2)
    feed(model, cache, IDS[:, :8], 8)
    skip_ahead(cache, 10**6)
    # Three layers pass on what they saw for three windows. After those, nothing from before the jump is left.
    close(feed(model, cache, IDS[:, 8:])[0, 18:], Sinks(model, 8, 2).feed(IDS[0])[26:])
    assert cache.seen == 10**6 + IDS.shape[1]


def test_holds_its_keys_at_their_positions_in_the_cache():
    model, cache = kvcompat.patch(one_layer()), SinkCache(8, 2)
    feed(model, cache, IDS, CALLS)
    keys, values = model(torch.cat([IDS[:, :2], IDS[:, -6:]], 1), use_cache=True).past_key_values[0]
    close((cache.key_cache[0], cache.value_cache[-1]), (keys, values))
    close((cache[0], cache.layers[0].keys), ((keys, values), keys))
    assert (cache.get_seq_length(), cache.get_max_length(), cache.seen_tokens) == (8, 8, IDS.shape[1])
    with pytest.raises(kvcompat.CompatError, match="not replaced"):
        cache.key_cache[0] = keys


def test_crops_anywhere_while_whole_and_by_one_token_after():
    model, cache = kvcompat.patch(tiny()), SinkCache(8, 2)
    wanted, other = feed(model, SinkCache(8, 2), IDS, CALLS), tokens(8, seed=1)
    for length in (1, 5):
        feed(model, cache, torch.cat([IDS[:, cache.seen : length], other[:, length:]], 1), 8)
        assert cache.is_whole
        cache.crop(length)
    close(feed(model, cache, IDS[:, 5:20], 15), wanted[:, 5:20])
    feed(model, cache, other[:, :1])
    with pytest.raises(kvcompat.CompatError, match="cannot go back from 21 tokens to 19"):
        cache.crop(19)
    cache.crop(-1)
    with pytest.raises(kvcompat.CompatError, match="cannot go back"):
        cache.crop(-1)
    assert not cache.is_whole
    close(feed(model, cache, IDS[:, 20:], 3), wanted[:, 20:])


def test_is_transformers_sink_cache_where_that_has_none():
    before = vars(transformers).get("SinkCache")
    with kvcompat.install():
        from transformers import SinkCache as imported

        assert RELEASE < (4, 36) or imported is transformers.cache_utils.SinkCache
        assert (imported is SinkCache) != HAS_ITS_OWN
    assert HAS_ITS_OWN or vars(transformers).get("SinkCache") is before


@pytest.mark.parametrize("is_subclass", [False, True])
def test_the_hosts_class_behaves_like_ours_on_a_patched_model(is_subclass):
    model = kvcompat.patch(tiny())

    class Named(transformers.SinkCache):
        def __init__(self, **sizes):
            super().__init__(**sizes)
            self.name = "mine"

    cache = (Named if is_subclass else transformers.SinkCache)(window_length=8, num_sink_tokens=2)
    logits = torch.cat([model(part, past_key_values=cache).logits for part in IDS.split(CALLS, 1)], 1)
    close(logits, feed(model, SinkCache(8, 2), IDS, CALLS))
    assert isinstance(cache, Named if is_subclass else transformers.SinkCache)
    assert cache.key_cache[0].shape[2] == 8


def test_install_is_enough():
    model = one_layer()
    wanted = on_what_is_kept(model, IDS)
    kvcompat.install()
    close(feed(model, SinkCache(8, 2), IDS, CALLS), wanted)
