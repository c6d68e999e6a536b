"""Code that was written for the host keeps that release's meanings."""

import pytest
import torch
import transformers

import kvcompat
from tests.support.models import LAYERS, RELEASE, close, config_for, generate, old_code, tiny, tokens

pytestmark = pytest.mark.skipif(RELEASE < (4, 56), reason="the meanings changed later")


def test_empty_cache_from_a_config_keeps_its_length(installed):
    assert len(transformers.DynamicCache(config=config_for())) == LAYERS


def test_empty_cache_is_false_to_old_code():
    kvcompat.install(written_for="4.47")
    cache = transformers.DynamicCache(config=config_for())
    assert (bool(cache), len(cache)) == (False, 0)


@pytest.mark.skipif(RELEASE < (5, 14), reason="the meanings changed later")
def test_triples_signed_limit_and_dropping_nothing(installed):
    cache, count = tiny()(tokens(4)).past_key_values, 0
    assert [window for _, _, window in cache] == [layer[2] for layer in cache] == [None] * LAYERS
    assert cache.get_max_length() == -1
    cache.crop(-count)
    assert cache.get_seq_length() == 4


def test_crop_within_a_sliding_window(installed):
    model, ids = tiny("mistral", sliding_window=8), tokens(7)
    cache = model(ids).past_key_values
    cache.crop(3)
    close(model(ids[:, 3:], past_key_values=cache).logits, model(ids).logits[:, 3:])


def test_crop_beyond_a_sliding_window(installed):
    model, ids = tiny("mistral", sliding_window=4), tokens(10)
    cache = model(ids).past_key_values
    with pytest.raises(kvcompat.CompatError, match="sliding window"):
        cache.crop(6)
    assert not hasattr(cache, "key_cache")
    cache = kvcompat.patch(model, written_for="4.48")(ids).past_key_values
    cache.crop(6)
    close(model(ids[:, 6:], past_key_values=cache).logits, model(ids).logits[:, 6:])


def test_subclass_that_beam_search_cannot_reach(installed):
    model, make = tiny(), old_code("own_caches").Elsewhere
    assert torch.equal(generate(model, tokens(4), past_key_values=make()), generate(model, tokens(4)))
    with pytest.raises(kvcompat.CompatError, match="Define reorder_cache"):
        generate(model, tokens(4), past_key_values=make(), num_beams=2)


def test_subclass_defined_before_install_and_undone():
    make = old_code("own_caches").OwnLists
    before = dict(vars(make)), dict(vars(transformers.Cache)), dict(vars(transformers.DynamicCache))
    with kvcompat.install():
        assert torch.equal(generate(tiny(), tokens(4), past_key_values=make()), generate(tiny(), tokens(4)))
    assert before == (dict(vars(make)), dict(vars(transformers.Cache)), dict(vars(transformers.DynamicCache)))
