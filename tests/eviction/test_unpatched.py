"""SinkCache(config=...) where kvcompat has changed nothing."""

import pytest
import torch

import kvcompat
from kvcompat import CompatError
from kvcompat.eviction.sink import SinkCache
from kvcompat.history.families import past_of
from kvcompat.patching import process
from tests.support.eviction import ROTARY, feed, on_what_is_kept, one_layer, skip_ahead
from tests.support.models import RELEASE, close, generate, padded, tiny, tokens
from tests.support.papers import Sinks

IDS = tokens(30)


def keeps_a_cache(family):
    start, stop = {"llama": ((4, 38), (4, 41)), "qwen2": ((4, 42), (4, 45))}.get(family, (RELEASE, RELEASE))
    return past_of(family).milestones.takes_cache <= RELEASE and not start <= RELEASE < stop


KEEPING = [family for family in ROTARY if keeps_a_cache(family)]
on_llama = pytest.mark.skipif("llama" not in KEEPING, reason="this release's Llama does not keep the caller's cache")


@pytest.mark.parametrize("family", [family for family in ROTARY if family not in KEEPING])
def test_a_model_that_cannot_use_the_cache_is_refused(family):
    model = tiny(family)
    with pytest.raises(CompatError, match=r"kvcompat\.patch"):
        model(IDS, past_key_values=SinkCache(8, 2, model.config))


@pytest.mark.parametrize("backend", ["eager", None])
@pytest.mark.parametrize("family", KEEPING)
def test_equals_recomputing_on_what_it_keeps(family, backend):
    model = one_layer(family, backend)
    cache, wanted = SinkCache(8, 2, model.config), on_what_is_kept(model, IDS)
    close(feed(model, cache, IDS[:, :14], (3, *[1] * 11)), wanted[:, :14])
    # Room is made for a whole turn first, and a longer one is kept whole while it is read.
    for start, stop, earliest in ((14, 18, 12), (18, 27, 18)):
        visible = torch.cat([IDS[:, :2], IDS[:, earliest:stop]], 1)
        close(feed(model, cache, IDS[:, start:stop], 9), model(visible).logits[:, start - stop :])
    close(feed(model, cache, IDS[:, 27:]), wanted[:, 27:])
    assert not process.is_installed


@on_llama
def test_generates_as_a_patched_model_does():
    model, prompt = tiny(), tokens(5, rows=2)
    caches = [SinkCache(8, 2, model.config) for _ in range(2)]
    greedy = generate(model, prompt, 20, past_key_values=caches[0])
    close(feed(kvcompat.patch(model), caches[1], greedy)[:, 4:-1].argmax(-1), greedy[:, 5:])
    close(caches[0].value_cache[-1][:, :, 3:], caches[1].value_cache[-1][:, :, 2:-1])


@on_llama
def test_generates_over_turns_from_a_prompt_longer_than_the_window():
    model, ids = one_layer(), tokens(12)
    cache = SinkCache(8, 2, model.config)
    for seed in (1, 2):
        out, start = generate(model, ids, 5, past_key_values=cache, attention_mask=torch.ones_like(ids)), ids.shape[1]
        assert torch.equal(out[:, start + 1 :], on_what_is_kept(model, out)[:, start:-1].argmax(-1))
        ids = torch.cat([out, tokens(3, seed)], 1)


@on_llama
def test_has_not_drifted_after_a_million_positions():
    model = tiny()
    cache = SinkCache(8, 2, model.config)
    feed(model, cache, IDS[:, :8], 8)
    skip_ahead(cache, 10**6)
    close(feed(model, cache, IDS[:, 8:])[0, 18:], Sinks(model, 8, 2).feed(IDS[0])[26:])


@pytest.mark.skipif(RELEASE < (4, 41), reason="Llama's tables were exact, or it does not keep the caller's cache")
def test_follows_frequencies_that_a_cast_has_rounded():
    model = one_layer().to(torch.bfloat16).float()
    cache = SinkCache(8, 2, model.config)
    feed(model, cache, IDS[:, :8], 8)
    skip_ahead(cache, 1000)
    torch.testing.assert_close(
        feed(model, cache, IDS[:, 8:])[:, 6:], on_what_is_kept(model, IDS)[:, 14:], atol=2e-3, rtol=0
    )


@on_llama
def test_padding_and_a_missing_config_are_refused_at_once():
    model, ids = tiny(), padded(6)
    for cache, mask, reason in (
        (SinkCache(8, 2, model.config), ids != 0, "padding"),
        (SinkCache(8, 2), None, "config"),
    ):
        with pytest.raises(CompatError, match=reason):
            model(ids, attention_mask=mask, past_key_values=cache)
        assert cache.seen == 0


@on_llama
def test_attention_that_may_store_other_keys_is_refused():
    model = tiny()
    attention = model.model.layers[0].self_attn
    stock = attention.forward
    attention.forward = lambda *args, **kwargs: stock(*args, **kwargs)
    with pytest.raises(CompatError, match="cannot tell what"):
        model(IDS, past_key_values=SinkCache(8, 2, model.config))


def test_update_by_hand():
    cache, values = SinkCache(4, 1, tiny().config), torch.arange(6.0).view(1, 1, 6, 1).expand(1, 2, 6, 8)
    for value in values.split(1, 2):
        returned = cache.update(value, value, 0)[1]
    assert sorted(returned[0, 0, :, 0].tolist()) == [0, 3, 4, 5]


@on_llama
def test_a_subclass_has_its_own_update_called():
    class Counting(SinkCache):
        calls = 0

        def update(self, key_states, value_states, layer_idx, cache_kwargs=None):
            self.calls += 1
            return super().update(key_states, value_states, layer_idx, cache_kwargs)

    model, cache = kvcompat.patch(one_layer()), Counting(8, 2)
    close(feed(model, cache, IDS), on_what_is_kept(model, IDS))
    assert cache.calls == IDS.shape[1]
    ids = tokens(5, rows=2)
    assert torch.equal(
        *(
            generate(model, ids, 9 if RELEASE >= (4, 38) else 3, past_key_values=kind(8, 2))
            for kind in (Counting, SinkCache)
        )
    )
