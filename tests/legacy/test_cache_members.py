"""Old members of the cache classes keep their meaning. The same tests pass on 4.47 with nothing installed."""

import copy
import io

import pytest
import torch
import transformers

import kvcompat
from tests.support.models import LAYERS, RELEASE, close, config_for, generate, old_code, padded, recompute, tiny, tokens

pytestmark = pytest.mark.skipif(RELEASE < (4, 36), reason="no cache classes")
since_crop = pytest.mark.skipif(RELEASE < (4, 44), reason="later members")


@pytest.fixture(autouse=True, params=[True, False] if RELEASE == (4, 47) else [True])
def is_installed(request):
    if request.param:
        kvcompat.install(written_for={__name__: "4.47"})
    return request.param


def filled(count=6, rows=1):
    cache = transformers.DynamicCache()
    for index in range(LAYERS):
        cache.update(*torch.arange(2.0 * rows * count).view(2, rows, 1, count, 1) + index, index)
    return cache


@pytest.mark.skipif(RELEASE < (4, 47), reason="the class was a module, which torch.load refuses")
def test_allowing_the_cache_class_is_enough_to_load_one():
    buffer = io.BytesIO()
    torch.save(filled(), buffer)
    buffer.seek(0)
    with torch.serialization.safe_globals([transformers.DynamicCache, set]):
        assert torch.load(buffer, weights_only=True).key_cache[1].equal(filled().key_cache[1])


def test_lengths():
    cache = filled()
    assert (cache.seen_tokens, cache.get_usable_length(3, 1), cache.get_max_length()) == (6, 6, None)
    assert transformers.DynamicCache().get_max_length() is None
    assert RELEASE < (4, 46) or cache.get_max_cache_shape() is None


def test_seen_tokens_outlive_eviction_and_can_be_set():
    cache = filled()
    cache.key_cache[0], cache.value_cache[0] = cache.key_cache[0][:, :, 2:], cache.value_cache[0][:, :, 2:]
    cache.update(torch.zeros(1, 1, 1, 1), torch.zeros(1, 1, 1, 1), 0)
    assert (cache.seen_tokens, cache.get_seq_length()) == (7, 5)
    if RELEASE >= (4, 39):
        cache._seen_tokens += 3
        assert copy.deepcopy(cache).seen_tokens == 10


def test_lists_are_live_and_real():
    cache = transformers.DynamicCache()
    keys = cache.key_cache
    assert keys == []
    assert not cache
    cache.update(torch.ones(1, 1, 2, 1), torch.ones(1, 1, 2, 1), 0)
    cache.key_cache.append(torch.zeros(1, 1, 2, 1))
    cache.value_cache.append(torch.zeros(1, 1, 2, 1))
    assert len(keys) == len(cache) == cache.get_seq_length(1) == 2
    assert torch.stack(cache.key_cache).sum() == 2
    assert type(copy.deepcopy(cache.key_cache)) is list
    cache.key_cache, cache.value_cache = [], []
    assert not cache
    assert cache.get_seq_length() == 0


@pytest.mark.parametrize("rebinds", [False, True])
def test_writes_reach_the_model(rebinds):
    model, ids = tiny(), tokens(9)
    cache = transformers.DynamicCache.from_legacy_cache(model(ids).past_key_values)
    if rebinds:
        cache.key_cache = [keys[:, :, :5] for keys in cache.key_cache]
        cache.value_cache = [values[:, :, :5] for values in cache.value_cache]
    for index in range(0 if rebinds else LAYERS):
        cache.key_cache[index] = cache.key_cache[index][:, :, :5]
        cache.value_cache[index] = cache.value_cache[index][:, :, :5]
    close(model(ids[:, 5:], past_key_values=cache).logits, model(ids).logits[:, 5:])


def test_pairs():
    cache = filled()
    assert [(k.shape[2], v.shape[2]) for k, v in cache] == [(6, 6)] * LAYERS
    assert [len([tensor.cpu() for tensor in layer]) for layer in cache] == [2] * LAYERS
    assert cache[1][0] is cache.key_cache[1]
    assert cache[-1][1] is cache.value_cache[-1]
    with pytest.raises(KeyError):
        cache[LAYERS]
    store = io.BytesIO()
    torch.save([list(cache), cache.to_legacy_cache()], store)
    store.seek(0)
    for pairs in torch.load(store, weights_only=True):
        assert torch.equal(transformers.DynamicCache.from_legacy_cache(pairs)[2][1], cache[2][1])


def test_one_prefix_starts_several_caches():
    model, ids = kvcompat.patch(tiny(), written_for="4.37"), tokens(8)
    past = model(ids[:, :5]).past_key_values
    for _ in range(2):
        cache = transformers.DynamicCache.from_legacy_cache(past)
        close(model(ids[:, 5:], past_key_values=cache).logits, model(ids).logits[:, 5:])


@pytest.mark.parametrize("written_for", ["4.44", "4.57", "5.27"])
def test_converting_a_cache_copies_it(written_for):
    with kvcompat.install({__name__: written_for}):
        model, ids, prefix = tiny(), tokens(8), transformers.DynamicCache()
        model(ids[:, :5], past_key_values=prefix)
        for _ in range(2):
            cache = transformers.DynamicCache.from_legacy_cache(prefix)
            close(model(ids[:, 5:], past_key_values=cache).logits, model(ids).logits[:, 5:])
            assert (prefix.get_seq_length(), cache.get_seq_length()) == (5, 8)
        bounded = kvcompat.SinkCache(8, 2)
        assert transformers.DynamicCache.from_legacy_cache(bounded) is bounded


@since_crop
@pytest.mark.parametrize(("argument", "left"), [(4, 4), (0, 0), (-2, 4), (9, 6)])
def test_crop(argument, left):
    cache = filled()
    cache.crop(max_length=argument)
    assert (cache.get_seq_length(LAYERS - 1), cache.seen_tokens) == (left, left)


@since_crop
def test_batch_splits():
    cache = filled(rows=3)
    parts = cache.batch_split(3, 2)
    assert [len(part[0][0]) for part in parts] == [2, 1]
    assert torch.equal(transformers.DynamicCache.from_batch_splits(parts)[1][1], cache[1][1])


@since_crop
def test_encoder_decoder():
    cache = transformers.EncoderDecoderCache(self_attention_cache=filled(3), cross_attention_cache=filled(5))
    cache = transformers.EncoderDecoderCache.from_legacy_cache(cache.to_legacy_cache())
    assert [tensor.shape[2] for tensor in cache[1]] == [3, 3, 5, 5]
    assert cache.is_updated[1]
    cache.crop(maximum_length=2)
    assert [tensor.shape[2] for tensor in cache.to_legacy_cache()[0]] == [2, 2, 5, 5]
    assert transformers.EncoderDecoderCache.from_legacy_cache(None).to_legacy_cache() == ()


@pytest.mark.skipif(RELEASE < (4, 47), reason="later constructors")
@pytest.mark.parametrize("name", ["StaticCache", "SlidingWindowCache"])
@pytest.mark.parametrize("by_keyword", [False, True])
def test_static_constructors(name, by_keyword):
    model, make = tiny("mistral"), getattr(transformers, name)
    sizes = {"batch_size": 1, "max_cache_len": 16, "device": "cpu", "dtype": torch.float32}
    cache = make(config=model.config, **sizes) if by_keyword else make(model.config, *sizes.values())
    assert torch.equal(generate(model, tokens(5), past_key_values=cache), recompute(model, tokens(5)))
    assert cache.get_max_length() == cache.key_cache[0].shape[2] == 16
    assert isinstance(cache, transformers.SlidingWindowCache) == (name == "SlidingWindowCache")


@pytest.mark.skipif(RELEASE < (4, 47), reason="later classes")
def test_removed_classes():
    from transformers import HybridCache, OffloadedCache, QuantizedCacheConfig, QuantoQuantizedCache

    assert not isinstance(transformers.DynamicCache(LAYERS), HybridCache | OffloadedCache | QuantoQuantizedCache)
    assert QuantizedCacheConfig.from_dict({"nbits": 2}, axis_key=1).to_dict()["axis_key"] == 1
    assert HybridCache(config_for("mistral", head_dim=8), 1, 16, "cpu").get_max_length() == 16


@since_crop
@pytest.mark.parametrize("beams", [1, 2])
@pytest.mark.parametrize("name", ["OwnLists", "Counting", "NoBaseConstructor", "Placeholders"])
def test_subclasses(name, beams, is_installed):
    if is_installed:  # for a caller that is not old, the cache keeps the beams that were still running
        kvcompat.uninstall()
        kvcompat.install()
    model, cache = tiny(backend="eager"), getattr(old_code("own_caches"), name)()
    got = generate(model, padded(), past_key_values=cache, num_beams=beams)
    assert torch.equal(got, generate(model, padded(), num_beams=beams))
    assert cache.get_seq_length() == cache.key_cache[-1].shape[2] == 15
    assert name != "Counting" or cache.seen_tokens == 15


@since_crop
def test_subclass_gets_angles_and_slots():
    model, cache = tiny(), old_code("own_caches").Watching()
    generate(model, tokens(4), 3, past_key_values=cache)
    assert cache.slots == [[0, 1, 2, 3], [4], [5]]
    assert cache.angles == [(1, 4, 8), (1, 1, 8), (1, 1, 8)]


@pytest.mark.skipif(RELEASE < (4, 37), reason="the class is for a later release")
def test_early_subclass_gets_whole_tables_that_stop_at_its_limit():
    model, cache = kvcompat.patch(tiny(backend="eager"), written_for="4.37"), old_code("own_caches").Bounded()
    generate(model, tokens(4), 5, past_key_values=cache)
    assert cache.tables == [4, 5, 6, 6, 6]


@pytest.mark.skipif(RELEASE < (4, 56), reason="earlier releases have the constructor, or refuse it")
def test_quantized_cache_from_its_old_config():
    pytest.importorskip("hqq")
    config = transformers.QuantizedCacheConfig(backend="HQQ", nbits=8, q_group_size=8, residual_length=2)
    model, cache = tiny(), transformers.HQQQuantizedCache(cache_config=config)
    assert torch.equal(generate(model, tokens(8), past_key_values=cache), generate(model, tokens(8)))
    assert (cache.get_seq_length(), cache.layers[0].nbits) == (13, 8)
