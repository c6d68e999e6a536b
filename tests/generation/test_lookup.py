"""Prompt lookup and assistants give the tokens of plain decoding, in fewer steps."""

import copy

import pytest
import torch
import transformers

import kvcompat
from kvcompat import CompatError
from tests.support.conversations import (
    EVERYTHING,
    LONG,
    LOOKUP,
    Streamer,
    counting,
    joined,
    last,
    left_padded,
    turn,
    uncached,
    watched,
)
from tests.support.models import FAMILIES, RELEASE, close, fed, generate, old_code, tiny, tokens

RUN = torch.tensor([[*range(10, 30), 10, 11]])


@pytest.fixture
def counter():
    return watched(counting(tiny()))


@pytest.mark.parametrize("family", FAMILIES)
def test_rejected_drafts_leave_no_trace(family):
    sizes = {"n_positions": 128} if family == "gpt2" else LONG
    model, oracle = watched(tiny(family, **sizes)), tiny(family, **sizes)
    out = turn(model, EVERYTHING, 8, output_scores=True, **LOOKUP)
    assert max(model.lengths[1:]) == 5
    close(torch.stack(out.scores, dim=1), oracle(out.sequences[:, :-1]).logits[:, -8:])
    assert out.past_key_values[0][0].shape[2] == 67


@pytest.mark.parametrize(("eos", "stop"), [(None, 27), (15, 15), ([2, 19, 14], 14)])
def test_accepted_drafts_stop_at_an_eos_or_the_limit(counter, eos, stop):
    streamer = Streamer()
    out = turn(counter, RUN, 16, eos_token_id=eos, streamer=streamer, prompt_lookup_num_tokens=10)
    assert out.sequences[0, 22:].tolist() == list(range(12, stop + 1))
    assert streamer.tokens == [*out.sequences[0].tolist(), "end"]
    assert counter.lengths == [32, 5][: 1 + (eos is None)]
    assert out.past_key_values[0][0].shape[2] == out.sequences.shape[1] - 1
    assert last(turn(counter, torch.tensor([[40]]), cache=out.past_key_values)) == [[41, 42, 43, 44]]


def test_a_stopping_criterion_inside_a_draft(counter):
    class AtFifteen(transformers.StoppingCriteria):
        def __call__(self, ids, scores):
            return ids[:, -1] == 15

    out = generate(counter, RUN, 16, stopping_criteria=transformers.StoppingCriteriaList([AtFifteen()]), **LOOKUP)
    assert (out[0, 22:].tolist(), counter.lengths) == ([12, 13, 14, 15], [26])


def word_tokenizer():
    import tokenizers

    words = ["<pad>", *"abcdef", *(f"w{number:02}" for number in range(7, 61))]
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: index for index, word in enumerate(words)}, "<pad>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex(r"w\d\d|."), "isolated")
    core.decoder = tokenizers.decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", padding_side="left")


def test_a_stop_string_inside_a_draft(counter):
    streamer, batch = Streamer(), torch.cat([RUN, RUN - 1])
    options = {
        "stop_strings": ["4w1"],
        "tokenizer": word_tokenizer(),
        "prompt_lookup_num_tokens": 10,
        "eos_token_id": 2,
    }
    out = generate(counter, RUN, 16, streamer=streamer, **options)
    assert (out[0, 22:].tolist(), streamer.tokens[-2:], counter.lengths) == ([12, 13, 14, 15], [15, "end"], [32])
    assert generate(counter, batch, 16, **options)[:, 22:].tolist() == [[12, 13, 14, 15, 0], [11, 12, 13, 14, 15]]


def test_a_padded_batch_whose_rows_end_apart(counter):
    ids = left_padded([[*range(10, 30), 10], [*range(40, 55), 40]])
    out = generate(counter, ids, 12, eos_token_id=13, **LOOKUP)
    assert out[:, 21:].tolist() == [[11, 12, 13] + [0] * 9, list(range(41, 53))]
    assert len(counter.lengths) == 3


def test_sampling_and_penalties_are_those_of_plain_decoding():
    model, options = watched(tiny(**LONG)), {"do_sample": True, "repetition_penalty": 1.3, "temperature": 0.7}
    oracle = tiny(**LONG)
    torch.manual_seed(0)
    out = generate(model, EVERYTHING, 8, **options, **LOOKUP)
    torch.manual_seed(0)
    assert torch.equal(out, generate(oracle, EVERYTHING, 8, **options))
    assert max(model.lengths[1:]) > 1


def test_hidden_states_and_attentions_come_a_token_at_a_time():
    options = {"output_hidden_states": True, "output_attentions": True}
    plain = turn(counting(tiny(backend="eager")), RUN, 7, **options)
    out = turn(watched(counting(tiny(backend="eager"))), RUN, 7, **options, **LOOKUP)
    close(out.hidden_states, plain.hidden_states)
    close(out.attentions, plain.attentions)


def test_with_a_tuple_cache_and_old_attention(installed):
    model = kvcompat.patch(old_code("position_shift").convert(tiny(**LONG)))
    cache = tuple(model(EVERYTHING[:, :50]).past_key_values)
    assert last(turn(model, EVERYTHING, 8, cache=cache, **LOOKUP), 8) == uncached(EVERYTHING, 8, tiny(**LONG))
    assert fed(model)[:3] == [50, 10, 5]


@pytest.mark.skipif("mistral" not in FAMILIES, reason="this release has no sliding window")
@pytest.mark.parametrize("is_own", [False, True])
def test_sliding_layers_past_their_window(is_own):
    def build():
        return tiny("mistral", "eager", sliding_window=4, **LONG)

    model = watched(build())
    cache = transformers.DynamicCache(**{"config": model.config} if RELEASE >= (4, 56) else {}) if is_own else None
    out = turn(model, EVERYTHING, 10, cache=cache, **LOOKUP)
    assert (last(out, 10), max(model.lengths[1:])) == (uncached(EVERYTHING, 10, build()), 5)
    history = joined(out.sequences, tokens(3))
    assert last(turn(model, history, cache=out.past_key_values)) == uncached(history, 4, build())


@pytest.mark.skipif(RELEASE < (4, 42), reason="generate makes no static cache")
def test_a_static_cache(counter):
    assert last(generate(counter, RUN, 12, cache_implementation="static", **LOOKUP), 12) == [list(range(12, 24))]
    assert len(counter.lengths) < 6
    model = watched(tiny(**LONG))
    out = generate(model, EVERYTHING, 8, cache_implementation="static", **LOOKUP)
    assert (last(out, 8), max(model.lengths[1:])) == (uncached(EVERYTHING, 8, tiny(**LONG)), 5)


def test_an_assistant_on_a_batch_and_a_filled_cache(counter):
    ids = torch.tensor([[10, 11, 12], [30, 31, 32]])
    out = turn(counter, ids, 12, cache=counter(ids[:, :2]).past_key_values, assistant_model=counting(tiny()))
    assert (last(out, 12), len(counter.lengths)) == ([list(range(13, 25)), list(range(33, 45))], 2)


def test_a_turn_after_an_assistant_keeps_the_last_token():
    model = watched(tiny())
    first = turn(model, tokens(8), assistant_model=tiny(rope_theta=50.0), eos_token_id=2)
    assert last(first) == uncached(tokens(8))
    second = turn(model, tokens(3, 2), cache=first.past_key_values)
    assert last(second) == uncached(joined(first.sequences, tokens(3, 2)))


@pytest.mark.parametrize("length", [4, 10])
def test_attention_that_keeps_scores_is_refused_before_any_token(heavy, length):
    streamer = Streamer()
    with pytest.raises(CompatError, match="cannot be taken back"):
        generate(heavy, tokens(length), streamer=streamer, **LOOKUP)
    assert len(streamer.tokens) == length


def test_a_bounded_cache_is_refused_before_it_changes():
    cache = kvcompat.SinkCache(8, 2)
    with pytest.raises(CompatError, match="evicts"):
        generate(kvcompat.patch(tiny()), RUN, past_key_values=cache, **LOOKUP)
    assert cache.seen == 0


@pytest.mark.parametrize("family", [name for name in ("rwkv", "mamba") if name in transformers.CONFIG_MAPPING])
def test_a_recurrent_model_is_refused_and_otherwise_left_alone(family):
    config = transformers.AutoConfig.for_model(family, vocab_size=61, hidden_size=16, num_hidden_layers=2)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    wanted = copy.deepcopy(model).generate(RUN, max_new_tokens=3)
    with pytest.raises(CompatError, match="recurrent state"):
        kvcompat.patch(model).generate(RUN, max_new_tokens=3, **LOOKUP)
    assert torch.equal(model.generate(RUN, max_new_tokens=3), wanted)


@pytest.mark.parametrize("count", [0, -1, 2.5])
def test_a_bad_count(counter, count):
    with pytest.raises(CompatError, match="above 0"):
        generate(counter, RUN, prompt_lookup_num_tokens=count)


def test_a_cache_passes_through_the_pipeline():
    model, tokenizer = watched(tiny()), word_tokenizer()
    pipe = transformers.pipeline("text-generation", model=model, tokenizer=tokenizer, device="cpu")
    ids, options = torch.arange(10, 22)[None], {"max_new_tokens": 4, "do_sample": False, "return_tensors": True}
    cache = model(ids[:, :8]).past_key_values
    model.lengths.clear()
    [result] = pipe("".join(f"w{n}" for n in range(10, 22)), past_key_values=cache, cache_input="history", **options)
    assert ([result["generated_token_ids"][-4:]], model.lengths) == (uncached(ids), [4, 1, 1, 1])


def test_drafting_stops_when_old_attention_starts_to_evict(installed):
    model = watched(old_code("one_query").convert(tiny(**LONG), "right_softmax", budget=68))
    wanted = turn(model, EVERYTHING, 16)
    drafted = turn(model, EVERYTHING, 16, **LOOKUP)
    assert last(drafted, 16) == last(wanted, 16)
    close(tuple(drafted.past_key_values), tuple(wanted.past_key_values))
    assert (drafted.past_key_values[0][0].shape[2], model.lengths[1], model.lengths[-6:]) == (68, 5, [1] * 6)
