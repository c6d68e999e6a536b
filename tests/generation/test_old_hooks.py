"""Old code that calls or overrides the internals of `generate`, against uncached runs."""

from types import MethodType

import pytest
import torch
import transformers

import kvcompat
from tests.support.conversations import EVERYTHING, LOOKUP, Streamer, joined, last, turn, uncached, watched
from tests.support.models import FAMILIES, RELEASE, close, generate, old_code, padded, tiny, tokens


def own_model():
    code = old_code("own_model")
    return code.OwnModel(code.OwnConfig()).eval()


@pytest.fixture
def loops(installed):
    return old_code("loops")


def test_own_hooks_are_called_as_they_were_with_install_alone(installed):
    model = own_model()
    assert last(generate(model, padded(), 3), 3) == uncached(padded(), 3, own_model())
    steps = [("prepare", "NoneType", 10), ("prepare", "tuple", 11), ("prepare", "tuple", 12)]
    assert model.log == [entry for step in steps for entry in (step, ("update",))]
    assert last(generate(model, tokens(5), 3), 3) == uncached(tokens(5), 3, own_model())


def test_a_model_built_before_patch_inherits_generate():
    model = own_model()
    assert last(generate(kvcompat.patch(model), tokens(5))) == last(generate(own_model(), tokens(5)))


def test_own_reorder_cache_serves_beams():
    model = watched(own_model())
    got = generate(model, padded(), 5, num_beams=3)
    assert model.lengths == [10, 1, 1, 1, 1]
    for row, prompt in zip(got, padded(), strict=True):
        beams = [(0.0, prompt[prompt != 0])]
        for _ in range(5):
            scores = [(score + model(ids[None]).logits[0, -1].log_softmax(0), ids) for score, ids in beams]
            options = [
                (it.item(), torch.cat([ids, token[None]]))
                for s, ids in scores
                for it, token in zip(*s.topk(3), strict=True)
            ]
            beams = sorted(options, key=lambda option: -option[0])[:3]
        assert row[-5:].tolist() == beams[0][1][-5:].tolist()


def test_turns_and_lookup_on_a_sequence_first_cache():
    model = watched(own_model())
    first = turn(model, tokens(9))
    history = joined(first.sequences, tokens(3, 2))
    second = turn(model, tokens(3, 2), cache=first.past_key_values)
    assert (last(second), model.lengths) == (uncached(history, 4, own_model()), [4, 1, 1, 1])
    assert (last(turn(model, history, cache=second.past_key_values)), model.lengths[0]) == (last(second), 1)
    assert last(turn(model, EVERYTHING, 8, **LOOKUP), 8) == uncached(EVERYTHING, 8, own_model())
    assert max(model.lengths[1:]) == 5


@pytest.mark.parametrize("family", FAMILIES)
def test_a_loop_over_the_stock_hooks(loops, family):
    model, oracle = watched(tiny(family)), tiny(family)
    out = loops.stream(model, padded(), (padded() != 0).long(), 4, do_sample=True, temperature=0.5, top_k=0)
    assert (last(out), model.lengths) == (uncached(padded(), 4, oracle), [10, 1, 1, 1])
    close(out.scores[0][:1], oracle(padded()[:1]).logits[:, -1] / 0.5)  # applied once


def test_the_same_loop_with_install_alone(loops):
    out = loops.stream(tiny(), tokens(6), torch.ones(1, 6, dtype=torch.long), 4, do_sample=True)
    assert last(out) == uncached(tokens(6))
    assert out.scores[0].isfinite().sum() == 50  # the default top_k


@pytest.mark.skipif(RELEASE < (4, 35), reason="written for 4.35, whose preparation first took several tokens")
def test_a_loop_that_crops(loops):
    model = watched(tiny())
    assert last(loops.guess_and_check(model, tokens(6), 4)) == uncached(tokens(6))
    assert model.lengths == [7, 2, 2, 2]


@pytest.mark.skipif(RELEASE < (4, 42), reason="written for 4.44")
def test_hooks_that_count_by_cache_position(loops):
    model = tiny()
    model.log = []
    model.prepare_inputs_for_generation = MethodType(loops.by_cache_position, model)
    model._update_model_kwargs_for_generation = MethodType(loops.named_update, model)
    assert last(generate(model, padded(), 3), 3) == uncached(padded(), 3)
    assert model.log == [(0, list(range(10))), (10, [10]), (11, [11])]


def test_a_wrapper_that_adds_a_prefix(loops):
    prefix = tuple(kvcompat.patch(tiny())(tokens(4, 1)).past_key_values)
    model = loops.with_prefix(watched(tiny()), prefix)
    assert last(generate(model, tokens(5), 4)) == uncached(joined(tokens(4, 1), tokens(5)))
    assert model.lengths == [5, 1, 1, 1]


def test_greedy_search_and_sample_apply_only_what_they_are_given(installed):
    model, streamer = tiny(), Streamer()
    model.generation_config.repetition_penalty = 9.0
    until = transformers.StoppingCriteriaList([transformers.MaxLengthCriteria(30)])
    wanted = uncached(tokens(6), 24)
    assert last(model.greedy_search(tokens(6), stopping_criteria=until, streamer=streamer), 24) == wanted
    assert streamer.tokens == [*wanted[0], "end"]
    best = transformers.LogitsProcessorList([transformers.TopKLogitsWarper(1)])
    assert last(model.sample(tokens(6), logits_warper=best, max_length=30, pad_token_id=0), 24) == wanted


def test_generate_calls_ones_own_sample(loops):
    model, ids = tiny(), tokens(6)
    model.sample = MethodType(loops.own_sample, model)
    got = generate(model, ids, 4, do_sample=True)
    assert got[0, 6:].tolist() == tiny()(got[:, :-1]).logits[0, 5:].topk(2).indices[:, 1].tolist()
    assert last(generate(model, ids, 4)) == uncached(ids)


@pytest.mark.skipif(RELEASE < (4, 41), reason="this release has a loop for each kind of step")
def test_ones_own_sample_under_both_names_serves_only_sampling(installed):
    calls, stock = [], transformers.GenerationMixin.sample

    def sample(self, input_ids, logits_processor=None, stopping_criteria=None, logits_warper=None, **kwargs):
        calls.append(len(logits_warper))
        return stock(self, input_ids, logits_processor, stopping_criteria, logits_warper, **kwargs)

    model = tiny()
    model.__class__ = type("Own", (type(model),), {"sample": sample, "_sample": sample})
    assert (last(generate(model, tokens(4), 3), 3), calls) == (uncached(tokens(4), 3), [])
    sampled = model.generate(tokens(4), max_new_tokens=3, do_sample=True, top_k=1)
    assert (last(sampled, 3), calls) == (uncached(tokens(4), 3), [1])


def test_top_k_top_p_filtering(installed):
    logits = torch.tensor([[0.5, 0.3, 0.15, 0.05]]).log()
    assert transformers.top_k_top_p_filtering(logits, top_k=3).isfinite().tolist() == [[True, True, True, False]]
    assert transformers.top_k_top_p_filtering(logits, top_p=0.7).isfinite().tolist() == [[True, True, False, False]]


def test_a_processor_may_prepare_inputs_and_run_the_model(loops):
    model = watched(tiny())

    def second_opinion(ids, scores):
        return scores + model(**model.prepare_inputs_for_generation(ids[:, -2:], use_cache=True)).logits[:, -1] * 0

    out = generate(model, tokens(6), 4, logits_processor=transformers.LogitsProcessorList([second_opinion]))
    assert (last(out), model.lengths) == (uncached(tokens(6)), [6, 2, 1, 2, 1, 2, 1, 2])


def test_a_cache_that_cannot_be_measured_goes_to_the_models_own_hook(installed):
    model, given = own_model(), object()
    with pytest.raises(TypeError, match="not subscriptable"):
        generate(model, tokens(3), past_key_values=given)
    assert model.log == [("prepare", "object", 3)]


def test_what_comes_from_embeddings_begins_with_a_bos_as_on_4_33():
    model = kvcompat.patch(tiny(), written_for="4.33")
    out = model.generate(inputs_embeds=model.get_input_embeddings()(tokens(5)), max_new_tokens=4)
    assert out.tolist() == [[1, *uncached(tokens(5))[0]]]
