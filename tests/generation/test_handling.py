"""Caches that the caller has worked on between turns, and calls that go wrong."""

import pytest
import torch
import transformers

import kvcompat
from kvcompat import CompatError
from tests.support.conversations import joined, last, left_padded, needs_cache_classes, turn, uncached, watched
from tests.support.models import LAYERS, RELEASE, close, generate, old_code, tiny, tokens


@pytest.mark.parametrize("goes_on", [False, True])
def test_the_input_says_whether_a_cache_that_was_used_again_has_grown(goes_on):
    model, prefix, step = watched(tiny()), tokens(6), tokens(2, 1)
    cache = model(prefix).past_key_values
    model(step, past_key_values=cache)
    history = joined(prefix, step, tokens(3, 2)) if goes_on else joined(prefix, tokens(3, 2))
    assert last(turn(model, history, cache=cache)) == uncached(history)
    assert model.lengths[0] == (5 if goes_on and RELEASE < (4, 48) else 3)


def keep(cache, columns):
    cache.key_cache = [keys[:, :, columns] for keys in cache.key_cache]
    cache.value_cache = [values[:, :, columns] for values in cache.value_cache]


@needs_cache_classes
def test_a_cache_that_was_cut_short_by_hand():
    model, cache = watched(tiny()), transformers.DynamicCache()
    first = turn(model, tokens(8), cache=cache)
    keep(cache, slice(5))
    history = joined(first.sequences, tokens(3, 2))
    assert (last(turn(model, history, cache=cache)), model.lengths[0]) == (uncached(history), 10)


@pytest.mark.skipif(RELEASE < (4, 38), reason="the rotary tables end with the stored tokens")
def test_a_cache_that_was_thinned_by_hand():
    """With one layer, dropping a token's keys is the same as masking it."""
    model, cache = watched(tiny(num_hidden_layers=1)), transformers.DynamicCache()
    first = turn(model, tokens(8), cache=cache)
    keep(cache, [0, 1, *range(5, 11)])
    history = joined(first.sequences, tokens(3, 2))
    second = turn(model, history, cache=cache, output_scores=True, attention_mask=torch.ones_like(history))
    mask = torch.ones_like(history).index_fill(1, torch.tensor([2, 3, 4]), 0)
    close(second.scores[0], tiny(num_hidden_layers=1)(history, attention_mask=mask).logits[:, -1])
    assert model.lengths[0] == 4


@needs_cache_classes
def test_rows_are_shifted_inside_the_callers_own_cache():
    model, cache = watched(tiny()), transformers.DynamicCache()
    first = turn(model, tokens(6, rows=2), cache=cache)
    rows = [[*row.tolist(), *tokens(count, 2)[0].tolist()] for row, count in zip(first.sequences, (1, 4), strict=True)]
    history = left_padded(rows)
    assert (last(turn(model, history, cache=cache)), model.lengths[0]) == (uncached(history), 5)
    assert cache.get_seq_length() == 17


@needs_cache_classes
def test_rows_that_the_caller_has_repeated_for_beams():
    model, ids = watched(tiny()), tokens(8, rows=2)
    cache = model(ids[:, :5]).past_key_values
    cache.batch_repeat_interleave(3)
    assert turn(model, ids, cache=cache, num_beams=3).sequences.equal(generate(tiny(), ids, 4, num_beams=3))
    assert model.lengths[0] == 3


@needs_cache_classes
def test_a_row_that_the_caller_has_picked():
    model, ids = watched(tiny()), tokens(8, rows=2)
    cache = model(ids[:, :5]).past_key_values
    cache.batch_select_indices(torch.tensor([1]))
    assert (last(turn(model, ids[1:], cache=cache)), model.lengths[0]) == (uncached(ids[1:]), 3)


def test_padding_is_known_without_a_mask():
    model, ids = watched(tiny()), left_padded([[5, 6, 7, 8, 9], [10, 11, 12]])
    first = turn(model, ids, attention_mask=None)
    history = joined(first.sequences, tokens(2, 2, rows=2))
    second = turn(model, history, cache=first.past_key_values, attention_mask=None)
    assert (last(second), model.lengths[0]) == (uncached(history), 3)


def test_token_types_of_a_new_turn():
    model = watched(tiny("gpt2"))
    first = turn(model, tokens(8), token_type_ids=torch.full((1, 8), 5))
    second = turn(model, tokens(3, 2), cache=first.past_key_values, token_type_ids=torch.full((1, 3), 5))
    history = joined(first.sequences, tokens(3, 2))
    assert last(second) == last(generate(tiny("gpt2"), history, 4, token_type_ids=torch.full_like(history, 5)))


def test_states_and_weights_of_a_turn_that_is_fed_in_pieces():
    model, ids = watched(tiny(backend="eager")), tokens(9)
    asked = {"output_hidden_states": True, "output_attentions": True}
    out = turn(model, ids, cache=model(ids[:, :4]).past_key_values, prefill_chunk_size=2, **asked)
    whole = tiny(backend="eager")(ids, **asked)
    close(out.hidden_states[0], tuple(states[:, 4:] for states in whole.hidden_states))
    close(out.attentions[0], tuple(weights[:, :, 4:] for weights in whole.attentions))
    assert model.lengths[:3] == [2, 2, 1]


@pytest.mark.skipif(RELEASE == (4, 38), reason="its own mask ends at max_position_embeddings")
def test_drafts_do_not_stretch_dynamic_rope():
    settings = {"max_position_embeddings": 24, "rope_scaling": {"type": "dynamic", "factor": 4.0}}
    ids = joined(tokens(12), tokens(12)[:, :6])
    wanted = turn(tiny(**settings), ids, 12, output_scores=True)
    drafted = turn(kvcompat.patch(tiny(**settings)), ids, 12, output_scores=True, prompt_lookup_num_tokens=10)
    close(drafted.scores, wanted.scores)


def test_beams_over_old_attention_with_the_models_own_reordering(installed):
    model, ids, calls = kvcompat.patch(old_code("one_query").convert(tiny(), "right_softmax")), tokens(6), []

    def reorder(past, rows):
        calls.append(type(past))
        return tuple(tuple(tensor[rows] for tensor in layer) for layer in past)

    model._reorder_cache = reorder
    assert generate(model, ids, num_beams=3).equal(generate(tiny(), ids, num_beams=3))
    assert set(calls) == {tuple}


class Interrupting(transformers.LogitsProcessor):
    def __init__(self, length):
        self.length = length

    def __call__(self, input_ids, scores):
        if input_ids.shape[1] == self.length:
            raise KeyboardInterrupt
        return scores


@needs_cache_classes
def test_an_interrupted_beam_search_gives_the_cache_back():
    model, cache, ids = watched(tiny()), transformers.DynamicCache(), tokens(9)
    model(ids[:, :5], past_key_values=cache)
    with pytest.raises(KeyboardInterrupt):
        turn(model, ids, cache=cache, num_beams=3, logits_processor=[Interrupting(11)])
    assert [tuple(keys.shape[::2]) for keys in cache.key_cache] == [(1, 5)] * LAYERS
    assert (last(turn(model, ids, cache=cache)), model.lengths[0]) == (uncached(ids), 4)


def test_an_interrupted_cache_that_has_evicted_keeps_the_tokens_so_far():
    model, cache = watched(tiny()), kvcompat.SinkCache(8, 2)
    wanted = generate(model, tokens(10), 12, past_key_values=kvcompat.SinkCache(8, 2))
    turn(model, wanted[:, :10], 2, cache=cache)
    with pytest.raises(KeyboardInterrupt):
        turn(model, wanted[:, :12], 10, cache=cache, logits_processor=[Interrupting(16)])
    assert turn(model, wanted[:, :17], 5, cache=cache).sequences.equal(wanted)
    assert model.lengths[0] == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"use_cache": False}, "use_cache=False"),
        ({"cache_implementation": "static"}, "both a cache and cache_implementation"),
        ({"penalty_alpha": 0.5, "top_k": 4}, "Contrastive search"),
        ({"attention_mask": torch.ones(1, 40, dtype=torch.long)}, "must cover the cache and the input"),
        ({"position_ids": torch.arange(3)[None]}, "for the input alone"),
    ],
)
def test_refusals_leave_the_cache_usable(options, message):
    model = watched(tiny())
    first = turn(model, tokens(8))
    with pytest.raises(CompatError, match=message):
        turn(model, tokens(3, 2), cache=first.past_key_values, **options)
    second = turn(model, tokens(3, 2), cache=first.past_key_values)
    assert last(second) == uncached(joined(first.sequences, tokens(3, 2)))


def test_a_cache_of_another_batch_is_refused():
    model = watched(tiny())
    with pytest.raises(CompatError, match="2 rows, and the input has 3"):
        turn(model, tokens(3, 2, rows=3), cache=turn(model, tokens(8, rows=2)).past_key_values)
