"""Saving a conversation. The stored file is in format 1, from transformers 5.27.1, and is read on every release."""

import io
import pickle
from pathlib import Path

import pytest
import torch

import kvcompat
from kvcompat import CompatError, SinkCache
from kvcompat.eviction import saving
from tests.support.eviction import KINDS, each_kind, feed
from tests.support.models import close, generate, padded, tiny, tokens

STORED = Path(__file__).with_name("stored") / "bounded-1.pt"
FIRST = padded(12)


def after_first_turn(model, make):
    cache = make()
    return cache, generate(model, FIRST, 4, past_key_values=cache)


def reloaded(cache, **options):
    torch.save(cache, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True, **options)


@pytest.mark.parametrize("kind", KINDS)
def test_a_stored_conversation_goes_on(kind):
    model, turn = kvcompat.patch(tiny()), tokens(3, seed=1, rows=2)
    stored, (cache, _) = torch.load(STORED, weights_only=True)[kind], after_first_turn(model, KINDS[kind])
    assert (repr(stored), stored.seen, stored.counts) == (repr(cache), 15, [15, 12])
    close(list(stored), list(cache))
    assert torch.equal(*(generate(model, turn, 5, past_key_values=it) for it in (stored, cache)))
    close(feed(model, stored, turn), feed(model, cache, turn))


@each_kind
def test_an_empty_cache_and_what_the_user_has_put_on_it(make):
    model, cache = kvcompat.patch(tiny()), make()
    cache.title = "first"
    for loaded in (reloaded(cache), pickle.loads(pickle.dumps(cache))):
        assert loaded.title == "first"
        close(feed(model, loaded, FIRST[:1], 4), feed(model, make(), FIRST[:1], 4))


def test_empty_slots_are_not_saved():
    model, cache = kvcompat.patch(tiny()), SinkCache(4000, 4)
    feed(model, cache, FIRST[:1], 12)
    assert len(pickle.dumps(cache)) < 20_000
    close(feed(model, reloaded(cache), FIRST[:1]), feed(model, cache, FIRST[:1]))


def test_a_model_with_other_rotary_positions_is_refused():
    cache = reloaded(after_first_turn(kvcompat.patch(tiny()), KINDS["sink"])[0])
    with pytest.raises(CompatError, match="other rotary positions"):
        kvcompat.patch(tiny(rope_theta=100.0))(FIRST, past_key_values=cache)


def test_a_later_format_is_refused(monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(saving, "VERSION", 2)
        saved = pickle.dumps(SinkCache(8, 2))
    with pytest.raises(CompatError, match="format 2"):
        pickle.loads(saved)
