"""A second turn, in each way that it can be given."""

import copy
import io

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import kvcompat
from kvcompat import CompatError
from tests.support.conversations import joined, last, left_padded, needs_cache_classes, turn, uncached, watched
from tests.support.models import FAMILIES, RELEASE, close, fed, generate, padded, tiny, tokens


def unpadded_tiny(family="llama", **options):
    """Its head never picks the padding token, so a history can be told from its padding by the ids."""
    model = tiny(family, **options)
    model.get_output_embeddings().register_forward_hook(lambda *call: call[2].index_fill(-1, torch.tensor([0]), -99))
    return model


@pytest.fixture
def model():
    return watched(unpadded_tiny())


def wanted(ids, count=4):
    return uncached(ids, count, unpadded_tiny())


@pytest.mark.parametrize("family", FAMILIES)
def test_history_and_new_turn_in_every_family(family):
    model, oracle = watched(unpadded_tiny(family)), unpadded_tiny(family)
    first = turn(model, tokens(8))
    history = joined(first.sequences, tokens(5, 2))
    second = turn(model, history, cache=first.past_key_values)
    assert (last(second), model.lengths) == (uncached(history, 4, oracle), [6, 1, 1, 1])
    third = turn(model, tokens(3, 3), cache=second.past_key_values)
    assert last(third) == uncached(joined(second.sequences, tokens(3, 3)), 4, oracle)
    assert (third.sequences[:, :3].tolist(), model.lengths) == (tokens(3, 3).tolist(), [4, 1, 1, 1])


FORMS = {
    "as_returned": lambda cache: cache,
    "tuples": lambda cache: tuple((k, v) for k, v in cache),
    "lists": lambda cache: [[k, v] for k, v in cache],
    "deep_copy": copy.deepcopy,
}


def saved(cache):
    store = io.BytesIO()
    torch.save(cache, store)
    store.seek(0)
    return torch.load(store, weights_only=True)


@pytest.mark.parametrize("form", [*FORMS.values(), saved], ids=[*FORMS, "saved"])
def test_the_last_generated_token_survives_every_form(model, form):
    first = turn(model, tokens(8))
    second = turn(model, tokens(3, 2), cache=form(first.past_key_values))
    assert (last(second), model.lengths[0]) == (wanted(joined(first.sequences, tokens(3, 2))), 4)


@pytest.mark.parametrize("family", ["llama", "opt", "gpt_neox"])
def test_the_callers_own_object_is_updated_in_place(family):
    model, cache = watched(unpadded_tiny(family)), transformers.DynamicCache()
    history = generate(model, tokens(8), 4, past_key_values=cache)
    second = turn(model, tokens(3, 2), cache=cache)
    assert second.past_key_values is cache or RELEASE < (4, 36)  # which return tuples
    assert last(second) == uncached(joined(history, tokens(3, 2)), 4, unpadded_tiny(family))
    assert cache.get_seq_length() == 18


@pytest.mark.parametrize("length", [8, 5, 1])
def test_exactly_the_cached_prompt_or_less(model, length):
    ids = tokens(8)
    second = turn(model, ids[:, :length], cache=model(ids).past_key_values)
    assert (last(second), model.lengths[0]) == (wanted(ids[:, :length]), 1)


@pytest.mark.parametrize(("place", "fed_first"), [(0, 19), (5, 14), (11, 8)])
def test_a_retokenised_history_is_cropped_to_what_it_shares(model, place, fed_first):
    first = turn(model, tokens(8))
    other = (first.sequences[:, place : place + 1] % 50 + 4).repeat(1, 3)
    history = joined(first.sequences[:, :place], other, first.sequences[:, place + 1 :], tokens(5, 2))
    second = turn(model, history, cache=first.past_key_values)
    assert (last(second), model.lengths[0]) == (wanted(history), fed_first)


@pytest.mark.parametrize("counts_pending", [False, True])
def test_a_longer_mask_says_whether_the_pending_token_counts(model, counts_pending):
    first, new = turn(model, tokens(8)), tokens(20, 2)
    before = first.sequences if counts_pending else first.sequences[:, :-1]
    second = turn(model, new, cache=first.past_key_values, attention_mask=torch.ones_like(joined(before, new)))
    assert (last(second), model.lengths[0]) == (wanted(joined(before, new)), 20 + counts_pending)


DOUBTFUL = {
    "shares_a_header": lambda history: joined(history[:, :4], tokens(4, 5)),
    "longer_than_the_cache": lambda history: tokens(20, 5),
}


@pytest.mark.parametrize("kind", DOUBTFUL)
def test_doubtful_input_is_refused_until_cache_input_settles_it(model, kind):
    first = turn(model, tokens(8))
    ids, cache = DOUBTFUL[kind](first.sequences), tuple(first.past_key_values)
    with pytest.raises(CompatError, match=r'cache_input="history".*cache_input="new"'):
        turn(model, ids, cache=cache)
    assert last(turn(model, ids, cache=cache, cache_input="history")) == wanted(ids)
    assert last(turn(model, ids, cache=cache, cache_input="new")) == wanted(joined(first.sequences, ids))
    with pytest.raises(CompatError, match="cache_input is"):
        turn(model, ids, cache=cache, cache_input="old")


def test_a_templated_turn_is_not_taken_for_an_edited_history(model):
    header, markup = tokens(4, 1), tokens(7, 2)
    first = turn(model, joined(header, tokens(1, 3), markup))
    with pytest.raises(CompatError, match="cache_input"):
        turn(model, joined(header, tokens(1, 4), markup), cache=first.past_key_values)


def test_rows_that_disagree_are_refused(model):
    first = turn(model, tokens(8, rows=2))
    ids = torch.stack([first.sequences[0], tokens(12, 9)[0]])
    with pytest.raises(CompatError, match="Some rows"):
        turn(model, ids, cache=first.past_key_values)


def test_with_no_record_the_length_decides(model):
    ids = tokens(10)
    cache = tuple((k.clone(), v.clone()) for k, v in model(ids[:, :6]).past_key_values)
    assert last(turn(model, ids, cache=cache)) == last(turn(model, ids[:, 6:], cache=cache)) == wanted(ids)
    with pytest.raises(CompatError, match="not on record"):
        turn(model, ids[:, :6], cache=cache)
    assert last(turn(model, ids[:, :6], cache=cache, cache_input="history")) == wanted(ids[:, :6])


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("way", ["new", "repadded", "appended"])
def test_batches_with_turns_of_unequal_length(family, way):
    model, new = watched(unpadded_tiny(family)), left_padded([[2, 8], [2, 10, 11, 12, 13]])
    first = turn(model, padded())
    appended = joined(first.sequences, new)
    repadded = left_padded([row[row != 0].tolist() for row in appended])
    second = turn(model, {"new": new, "repadded": repadded, "appended": appended}[way], cache=first.past_key_values)
    if family == "falcon" and RELEASE == (4, 33):  # its positions are the columns, so its keys cannot be moved
        assert last(second) == last(generate(unpadded_tiny(family), appended if way == "appended" else repadded, 4))
    else:
        assert (last(second), model.lengths) == (uncached(appended, 4, unpadded_tiny(family)), [6, 1, 1, 1])


def test_a_row_that_ended_early_continues_after_its_eos(model):
    eos = wanted(padded())[0][1]
    first = turn(model, padded(), 6, eos_token_id=eos)
    assert first.sequences[0, -1] == 0
    second = turn(model, tokens(3, 2, rows=2), cache=first.past_key_values)
    assert (last(second), model.lengths[0]) == (wanted(joined(first.sequences, tokens(3, 2, rows=2))), 4)


def test_one_cached_prompt_serves_a_batch(model):
    prompt = tokens(6)
    ids = left_padded([[*prompt[0].tolist(), *rest] for rest in ([5], [6, 7, 8])])
    assert last(turn(model, ids, cache=model(prompt).past_key_values)) == wanted(ids)
    assert model.lengths[0] == 3


@pytest.mark.parametrize("with_positions", [False, True])
def test_a_padded_batch_preloaded_through_forward(model, with_positions):
    ids = padded(12)
    mask, cache = (ids != 0).long(), None
    for part in (slice(0, 5), slice(5, 9)):  # each with a mask for its own tokens only
        positions = {"position_ids": (mask.cumsum(1) - 1).clamp(min=0)[:, part]} if with_positions else {}
        cache = model(ids[:, part], attention_mask=mask[:, part], past_key_values=cache, **positions).past_key_values
    second = turn(model, ids, cache=cache, output_scores=True)
    assert (last(second), model.lengths[0]) == (wanted(ids), 3)
    close(second.scores[0][1], unpadded_tiny()(ids[1:, 3:]).logits[0, -1])


def test_forward_with_the_callers_cache_and_a_mask_for_the_new_tokens(model):
    ids, cache = tokens(9), transformers.DynamicCache()
    for part in ids.split(3, dim=1):
        logits = model(part, attention_mask=torch.ones_like(part), past_key_values=cache).logits
    close(logits, unpadded_tiny()(ids).logits[:, 6:])


def test_embeddings_before_and_after_a_cache(model):
    ids, embed = tokens(8), unpadded_tiny().get_input_embeddings()
    options = {"max_new_tokens": 4, "do_sample": False, "pad_token_id": 0, "return_dict_in_generate": True}
    first = model.generate(inputs_embeds=embed(ids), **options)
    history = joined(ids, torch.tensor(last(first)), tokens(3, 2))
    cache = tuple(first.past_key_values)
    assert last(turn(model, tokens(3, 2), cache=cache)) == wanted(history)
    for part in (history, tokens(3, 2)):
        assert last(model.generate(inputs_embeds=embed(part), past_key_values=cache, **options)) == wanted(history)


def test_penalties_see_the_whole_conversation(model):
    options = {"repetition_penalty": 5.0, "no_repeat_ngram_size": 1}
    first = turn(model, tokens(20), **options)
    history = joined(first.sequences, tokens(3, 2))
    second = turn(model, tokens(3, 2), 8, cache=first.past_key_values, **options)
    assert last(second, 8) == last(generate(unpadded_tiny(), history, 8, use_cache=False, **options), 8)
    assert last(second, 8) != wanted(history, 8)


@pytest.mark.parametrize("options", [{"num_beams": 3}, {"do_sample": True, "num_return_sequences": 2}])
def test_beams_and_samples_continue_and_are_continued(model, options):
    first, oracle = turn(model, padded()), unpadded_tiny()
    history = joined(first.sequences, tokens(3, 2, rows=2))
    torch.manual_seed(0)
    second = turn(model, tokens(3, 2, rows=2), cache=first.past_key_values, **options)
    torch.manual_seed(0)
    whole = generate(oracle, history, 4, **options)
    assert (last(second), model.lengths[0]) == (last(whole), 4)
    new = tokens(2, 3, rows=len(whole))
    assert last(turn(model, new, cache=second.past_key_values)) == wanted(joined(whole, new))
    assert model.lengths[0] <= 6


@needs_cache_classes
def test_memory_follows_the_caches_own_methods(model):
    cache = transformers.DynamicCache()
    history = generate(model, tokens(8, rows=3), 4, past_key_values=cache)
    cache.reorder_cache(torch.tensor([2, 0]))
    kvcompat.crop(cache, 9)
    if RELEASE >= (4, 42):
        cache.crop(8)
        cache.crop(-1)
        cache.batch_select_indices(torch.tensor([0]))
        cache.batch_repeat_interleave(2)
        history = history[[2, 2], :7]
    else:
        history = history[[2, 0], :9]
    new = tokens(3, 2, rows=2)
    assert (last(turn(model, new, cache=cache)), model.lengths[0]) == (wanted(joined(history, new)), 3)


@needs_cache_classes
def test_an_interrupted_turn_can_be_repeated(model):
    def interrupt(*_):
        if len(model.lengths) == 3:
            raise KeyboardInterrupt

    cache = transformers.DynamicCache()
    history = generate(model, tokens(8), 4, past_key_values=cache)
    with model.model.layers[1].register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        turn(model, tokens(3, 2), cache=cache)
    assert last(turn(model, tokens(3, 2), cache=cache)) == wanted(joined(history, tokens(3, 2)))


def test_evicting_attention_continues_a_history_longer_than_its_cache(heavy):
    twin = copy.deepcopy(heavy)
    first = turn(heavy, tokens(10), 6)
    history = joined(first.sequences, tokens(3, 2))
    second = turn(heavy, tokens(3, 2), cache=first.past_key_values)
    assert fed(heavy) == [10, 1, 1, 1, 1, 1, 4, 1, 1, 1]

    cache, start, picked = None, 0, []
    for count in fed(heavy):  # the same steps by hand
        places = torch.arange(start, start + count)[None]
        out = twin(joined(history, second.sequences[:, 3:])[:, places[0]], position_ids=places, past_key_values=cache)
        cache, start, picked = out.past_key_values, start + count, [*picked, out.logits[0, -1].argmax().item()]
    assert last(second) == [picked[-4:]]

    edited = joined(history[:, :5], history[:, 5:6] % 50 + 4, history[:, 6:], second.sequences[:, 3:])
    with pytest.raises(CompatError, match=r"evicted.*cache_input"):
        turn(heavy, edited, cache=second.past_key_values)


@pytest.mark.parametrize("kind", ["sink", "h2o"])
def test_bounded_caches_take_unequal_turns_row_by_row(model, kind):
    def talk(prompts, news, **options):
        cache = kvcompat.SinkCache(8, 2) if kind == "sink" else kvcompat.H2OCache(4, 4)
        first = turn(model, prompts, 6, cache=cache, **options)
        return first.sequences, last(turn(model, news, cache=cache))

    news = left_padded([[2, 8], [2, 10, 11, 12, 13]])
    # A row that ends early has its EOS fed alone, not with the next turn, and H2O evicts after each call.
    eos = talk(padded(), news)[0][0, 11].item() if kind == "sink" else None
    alone = [
        talk(p[p != 0][None], n[n != 0][None], eos_token_id=eos)[1][0] for p, n in zip(padded(), news, strict=True)
    ]
    assert talk(padded(), news, eos_token_id=eos)[1] == alone


@pytest.mark.skipif(RELEASE < (4, 44), reason="a static cache cannot be handed to generate")
def test_a_static_cache(model):
    sizes = {"max_batch_size": 1, "device": "cpu"} if RELEASE < (4, 56) else {}
    cache = transformers.StaticCache(config=model.config, max_cache_len=32, **sizes)
    history = joined(generate(model, tokens(8), 4, past_key_values=cache), tokens(3, 2))
    history[0, 9] = history[0, 9] % 50 + 4
    assert (last(turn(model, history, cache=cache)), model.lengths[0]) == (wanted(history), 6)


@pytest.mark.parametrize("family", ["bloom", "gptj", "gemma"])
def test_families_outside_the_bridge(family):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip("this release lacks the family")
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 61}
    extra = {"gptj": {"rotary_dim": 4}, "gemma": {"num_key_value_heads": 2, "head_dim": 8, "intermediate_size": 48}}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **sizes, **extra.get(family, {}), initializer_range=0.5)
    oracle = transformers.AutoModelForCausalLM.from_config(config).eval()
    oracle.generation_config.eos_token_id = None
    model = watched(copy.deepcopy(oracle))
    first = turn(model, tokens(9))
    history = joined(first.sequences, tokens(3, 2))
    second = turn(model, tokens(3, 2), cache=first.past_key_values)
    assert (last(second), model.lengths) == (uncached(history, 4, oracle), [4, 1, 1, 1])
    assert last(turn(model, history, cache=second.past_key_values)) == last(second)
    assert model.lengths[0] == 1


def test_chunked_prefill(model):
    first = turn(model, tokens(8), prefill_chunk_size=3)
    assert (last(first), model.lengths[:2], sum(model.lengths)) == (wanted(tokens(8)), [3, 3], 8 + 3)
    second = turn(model, tokens(4, 2), cache=first.past_key_values, prefill_chunk_size=3)
    assert (last(second), model.lengths[:3]) == (wanted(joined(first.sequences, tokens(4, 2))), [3, 2, 1])


@settings(max_examples=15, derandomize=True, deadline=None, database=None)
@given(
    turns=st.lists(
        st.tuples(
            st.sampled_from(["history", "new", "edited", "again"]),
            st.lists(st.integers(1, 3), min_size=2, max_size=2),
            st.integers(1, 3),
            st.sampled_from(list(FORMS)),
            st.sampled_from([None, 2]),
        ),
        min_size=2,
        max_size=4,
    ),
    rows=st.integers(1, 2),
)
def test_any_sequence_of_turns(turns, rows):
    model, cache = watched(unpadded_tiny()), None
    histories = [tokens(length, length)[0].tolist() for length in (9, 7)[:rows]]
    for index, (way, lengths, count, form, lookup) in enumerate(turns):
        news = [tokens(length, 20 + index + row)[0].tolist() for row, length in enumerate(lengths[:rows])]
        news = [[] for _ in news] if way == "again" else news
        if way == "edited":
            histories = [[*row[:-4], row[-4] % 50 + 4, *row[-3:]] for row in histories]
        histories = [old + new for old, new in zip(histories, news, strict=True)]
        ids, options = left_padded(histories), {"prompt_lookup_num_tokens": lookup}
        if cache is not None and way == "new":
            ids, options["cache_input"] = left_padded(news), "new"
        out = turn(model, ids, count, cache=cache and FORMS[form](cache), **options)
        assert last(out, count) == wanted(left_padded(histories), count)
        if cache is not None and lookup is None:
            assert model.lengths[0] == max(map(len, news)) + (4 if way == "edited" else 1)
        cache, histories = out.past_key_values, [a + b for a, b in zip(histories, last(out, count), strict=True)]


@pytest.mark.skipif(RELEASE < (4, 44), reason="generate returns no static cache")
def test_a_static_cache_that_is_too_small(model):
    first = turn(model, tokens(8), cache_implementation="static")
    if getattr(model, "_cache", None) is first.past_key_values:  # generate's own, sized for that one call
        second = turn(model, tokens(3, 2), cache=first.past_key_values)
        assert last(second) == wanted(joined(first.sequences, tokens(3, 2)))
        del model._cache
    with pytest.raises(CompatError, match="too few"):
        turn(model, tokens(3, 2), cache=first.past_key_values)


@pytest.mark.skipif("lfm2" not in transformers.CONFIG_MAPPING, reason="this release lacks the family")
def test_recurrent_layers_among_attention_are_fed_one_token_at_a_time():
    sizes = {"hidden_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 48}
    layers = {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"], "initializer_range": 0.4}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model("lfm2", vocab_size=61, eos_token_id=None, **sizes, **layers)
    oracle = transformers.AutoModelForCausalLM.from_config(config).eval()
    model = watched(copy.deepcopy(oracle))
    first = turn(model, tokens(9))
    second = turn(model, tokens(3, 2), cache=first.past_key_values)
    assert (last(second), model.lengths) == (uncached(joined(first.sequences, tokens(3, 2)), 4, oracle), [1] * 7)
    with pytest.raises(CompatError, match="recurrent state"):
        turn(model, tokens(9), prompt_lookup_num_tokens=2)
