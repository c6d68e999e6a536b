"""`kvcompat.crop`, and drafts on quantized caches."""

from types import SimpleNamespace

import pytest
import torch
import transformers

import kvcompat
from kvcompat import CompatError
from kvcompat.host.layers import layers_of
from tests.support.conversations import EVERYTHING, LONG, LOOKUP, last, needs_cache_classes, turn, uncached, watched
from tests.support.models import RELEASE, close, generate, padded, tiny, tokens


@pytest.mark.parametrize("length", [0, 4, 9, 20])
@pytest.mark.parametrize("form", ["returned", "tuples", "lists", pytest.param("own", marks=needs_cache_classes)])
def test_what_is_kept_continues_as_the_shorter_text(form, length):
    model, ids = kvcompat.patch(tiny()), tokens(12)
    cache = model(ids[:, :9], past_key_values=transformers.DynamicCache() if form == "own" else None).past_key_values
    cache = {"tuples": tuple(cache), "lists": [list(pair) for pair in cache]}.get(form, cache)
    cropped, kept = kvcompat.crop(cache, length), min(length, 9)
    assert type(cropped) is type(cache)
    assert cropped is cache or cache[0][0].shape[2] == 9
    close(model(ids[:, kept:], past_key_values=cropped).logits, tiny()(ids).logits[:, kept:])


def test_it_needs_neither_patch_nor_install():
    model, ids = tiny(), tokens(12)
    cache = kvcompat.crop(model(ids[:, :9]).past_key_values, 5)
    mask = torch.ones_like(ids)
    close(model(ids[:, 5:], attention_mask=mask, past_key_values=cache).logits, model(ids).logits[:, 5:])


def t5():
    torch.manual_seed(0)
    config = transformers.T5Config(vocab_size=61, d_model=16, d_kv=4, d_ff=16, num_layers=2, num_heads=2)
    config.decoder_start_token_id = 0
    return transformers.T5ForConditionalGeneration(config).eval()


def test_drafts_in_an_encoder_decoder():
    model, lengths = kvcompat.patch(t5()), []
    model.lm_head.register_forward_pre_hook(lambda _, args: lengths.append(args[0].shape[1]))
    wanted = generate(t5(), padded(), 16, use_cache=False)
    assert torch.equal(generate(model, padded(), 16, **LOOKUP), wanted)
    assert max(lengths) > 1


def test_the_encoders_keys_are_kept():
    model, ids = t5(), tokens(7)
    whole = model(input_ids=ids, decoder_input_ids=ids)
    cache = kvcompat.crop(whole.past_key_values, 6)
    close(model(input_ids=ids, decoder_input_ids=ids[:, 6:], past_key_values=cache).logits, whole.logits[:, 6:])


@pytest.mark.skipif(RELEASE < (4, 56), reason="this release has no sliding layers")
def test_sliding_layers_only_while_they_have_the_tokens():
    model, ids = tiny("mistral", sliding_window=6), tokens(12)
    cache = model(ids[:, :5], past_key_values=transformers.DynamicCache(config=model.config)).past_key_values
    close(model(ids[:, 3:], past_key_values=kvcompat.crop(cache, 3)).logits, model(ids).logits[:, 3:])
    with pytest.raises(CompatError, match="cannot be cropped"):
        kvcompat.crop(cache, 11)
    assert cache.get_seq_length() == 12


def test_evicted_pairs_and_bad_arguments_are_refused(heavy):
    cache = heavy(tokens(10)).past_key_values
    for form in (cache, tuple(cache)):
        with pytest.raises(CompatError, match="cannot be cropped"):
            kvcompat.crop(form, 7)
    with pytest.raises(CompatError, match="cannot be -1"):
        kvcompat.crop(cache, -1)
    with pytest.raises(CompatError, match="not a key-value cache"):
        kvcompat.crop("text", 1)


def unpack(packed, bits):
    return torch.cat([(packed >> shift) & (2**bits - 1) for shift in range(0, 8, bits)])


def quantized(backend, model):
    """Before 4.46 the quanto backend was a package that is gone. 4.54 and 4.55 miscount a quantized cache."""
    if ((4, 46) if backend == "quanto" else (4, 42)) > RELEASE or (4, 54) <= RELEASE < (4, 56):
        pytest.skip("this release has no working cache of that kind")
    if backend == "quanto":
        from optimum.quanto.library.extensions.cpp import ext

        ext._lib = SimpleNamespace(unpack=unpack)  # which it would spend minutes compiling
    options = {"nbits": 4 if backend == "quanto" else 8, "q_group_size": 8, "residual_length": 8}
    if RELEASE >= (4, 56):
        return transformers.QuantizedCache(backend, model.config, **options)
    backend = "HQQ" if backend == "hqq" else backend
    config = transformers.QuantizedCacheConfig(backend, compute_dtype=torch.float32, **options)
    return getattr(transformers, "HQQQuantizedCache" if backend == "HQQ" else "QuantoQuantizedCache")(config)


def contents(cache):
    """The keys of each layer."""
    return [
        torch.cat([it.quantizer._dequantize(it.blocks[0].get()), it.entries[0].get()], -2) for it in layers_of(cache)
    ]


@pytest.mark.parametrize("backend", ["hqq", "quanto"])
def test_drafts_leave_a_quantized_cache_as_plain_decoding_does(backend):
    model, oracle = watched(tiny(**LONG)), tiny(**LONG)
    plain, drafted = quantized(backend, model), quantized(backend, model)
    wanted = generate(oracle, EVERYTHING, 20, past_key_values=plain)
    assert torch.equal(turn(model, EVERYTHING, 20, cache=drafted, **LOOKUP).sequences, wanted)
    assert (max(model.lengths[1:]), drafted.get_seq_length()) == (5, 79)
    for got, expected in zip(contents(drafted), contents(plain), strict=True):
        torch.testing.assert_close(got, expected, atol=0.05, rtol=0)


@pytest.mark.parametrize("backend", ["hqq", "quanto"])
@pytest.mark.parametrize("length", [17, 16, 8, 0])
def test_cropping_a_quantized_cache(backend, length):
    model = kvcompat.patch(tiny())
    cache = quantized(backend, model)
    generate(model, tokens(16), 4, past_key_values=cache)
    before = contents(cache)
    assert kvcompat.crop(cache, length).get_seq_length() == length
    for got, expected in zip(contents(cache), before, strict=True) if length else ():
        step = float(expected.max() - expected.min()) / 15 if length < 16 else 0  # the block is quantized anew
        torch.testing.assert_close(got, expected[:, :, :length], atol=step, rtol=0)
    model(tokens(3), past_key_values=cache)
    assert [keys.shape[2] for keys in contents(cache)] == [length + 3] * 3


@pytest.mark.skipif(RELEASE < (4, 42), reason="caches have no crop method")
@pytest.mark.parametrize("argument", [4, -5, 0])
def test_the_returned_caches_own_method_has_its_old_meaning(argument):
    model, ids = kvcompat.patch(tiny(), written_for="4.50"), tokens(12)
    cache, kept = model(ids[:, :9]).past_key_values, 4 if argument else 0
    cache.crop(argument)
    close(model(ids[:, kept:], past_key_values=cache).logits, tiny()(ids).logits[:, kept:])


def test_cropping_to_the_prompt_forgets_a_single_generated_token():
    model, ids = watched(tiny()), tokens(12)
    cache = kvcompat.crop(turn(model, ids[:, :8], 1).past_key_values, 8)
    assert (last(turn(model, ids[:, 8:], cache=cache)), model.lengths[0]) == (uncached(ids), 4)
