"""Both caches under `generate` and `pipeline`, against hand-written loops."""

import copy

import pytest
import tokenizers
import torch
import transformers

import kvcompat
from kvcompat import H2OCache, SinkCache
from tests.support.eviction import KINDS, ROTARY, each_kind, feed
from tests.support.models import FAMILIES, VOCABULARY, close, generate, padded, tiny, tokens


def by_hand(model, cache, ids, count):
    """The new tokens. The last one is not fed."""
    new = []
    for _ in range(count):
        new.append(ids := model(ids, past_key_values=cache).logits[:, -1:].argmax(-1))
    return torch.cat(new, 1)


@pytest.mark.parametrize(
    ("family", "kind"), [(family, "sink" if family in ROTARY[1::2] else "h2o") for family in FAMILIES]
)
def test_a_padded_batch_of_prompts_longer_than_the_budget(family, kind):
    model, ids, cache = kvcompat.patch(tiny(family)), padded(10), KINDS[kind]()
    outputs = generate(model, ids, 6, past_key_values=cache, return_dict_in_generate=True)
    for row, result in zip(ids, outputs.sequences, strict=True):
        assert result[10:].tolist() == by_hand(model, KINDS[kind](), row[row != 0][None], 6)[0].tolist()
    assert (cache.seen, cache.get_seq_length()) == (15, cache.budget)


@each_kind
@pytest.mark.parametrize("gives_history", [True, False])
def test_turns_far_beyond_the_budget(make, gives_history):
    model, cache, own = kvcompat.patch(tiny()), make(), make()
    history = pending = tokens(0)
    for seed in range(1, 7):  # they end beyond the model's 64 positions
        turn = tokens(6, seed)
        history = torch.cat([history, turn], 1)
        ids = history if gives_history else turn
        answer = generate(model, ids, 6, past_key_values=cache, attention_mask=torch.ones_like(ids))[:, -6:]
        assert answer.tolist() == by_hand(model, own, torch.cat([pending, turn], 1), 6).tolist()
        history, pending = torch.cat([history, answer], 1), answer[:, -1:]
    assert cache.seen == history.shape[1] - 1


@each_kind
def test_goes_on_from_a_padded_forward(make):
    model, ids, cache = kvcompat.patch(tiny()), padded(7), make()
    model(ids[:, :5], attention_mask=(ids[:, :5] != 0).long(), past_key_values=cache)
    outputs = generate(model, ids, 1, past_key_values=cache, output_scores=True, return_dict_in_generate=True)
    close(outputs.scores[0][1], model(ids[1:, 3:], use_cache=False).logits[0, -1])


@each_kind
def test_beams_are_scored_as_each_would_be_alone(make):
    model, prompt = kvcompat.patch(tiny()), tokens(5)
    options = {"num_beams": 3, "num_return_sequences": 3, "length_penalty": 0.0, "output_scores": True}
    outputs = generate(model, prompt, 9, past_key_values=make(), return_dict_in_generate=True, **options)
    logits = feed(model, make(), outputs.sequences[:, :-1], (5, *[1] * 8))[:, 4:]
    close(outputs.sequences_scores, logits.log_softmax(-1).gather(2, outputs.sequences[:, 5:, None]).sum((1, 2)))


@each_kind
def test_one_prefix_serves_several_continuations(make):
    model, prefix, cache = kvcompat.patch(tiny()), tokens(12), make()
    model(prefix, past_key_values=cache)
    for turn in (tokens(3, seed=1), tokens(3, seed=2)):
        answer = generate(model, torch.cat([prefix, turn], 1), 4, past_key_values=copy.deepcopy(cache))[:, -4:]
        assert answer.tolist() == by_hand(model, copy.deepcopy(cache), turn, 4).tolist()
    cache.reset()
    assert generate(model, turn, 8, past_key_values=cache)[:, 3:].tolist() == by_hand(model, make(), turn, 8).tolist()


@pytest.mark.parametrize("make", [lambda: SinkCache(8, 2), lambda: H2OCache(3, 4)])
def test_pipeline(make):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(VOCABULARY)}, "w2"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    names = ["input_ids", "attention_mask"]
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", model_input_names=names)
    model, prompt, cache = kvcompat.patch(tiny()), tokens(5), make()
    write = transformers.pipeline("text-generation", model=model, tokenizer=tokenizer, device="cpu")
    options = {"max_new_tokens": 12, "do_sample": False, "return_tensors": True}
    (result,) = write(tokenizer.decode(prompt[0]), past_key_values=cache, **options)
    assert list(result["generated_token_ids"])[5:] == by_hand(model, make(), prompt, 12)[0].tolist()
    assert not cache.is_whole
