"""Fast forwards that take a cache to mean that one token is new."""

import pytest
import torch
import transformers

import kvcompat
from tests.support.conversations import counting, joined, last, turn, uncached, watched
from tests.support.models import RELEASE, close, old_code, tiny, tokens


def hurry(model, flaw):
    """`flaw` gets the ids of each call that has a filled cache."""
    stock = model.model.forward

    def forward(input_ids=None, **kwargs):
        cache = kwargs.get("past_key_values", kwargs.get("cache"))
        if cache is not None and (isinstance(cache, tuple) or cache.get_seq_length()):
            input_ids = flaw(input_ids, kwargs)
        return stock(input_ids=input_ids, **kwargs)

    model.model.forward = forward
    return watched(model)


def fails(ids, kwargs):
    return ids.view(len(ids), 1)


def looks_at_the_last(ids, kwargs):
    for name in ("position_ids", "cache_position"):
        if kwargs.get(name) is not None:
            kwargs[name] = kwargs[name][..., -1:]
    kwargs["attention_mask"] = None
    return ids[:, -1:]


def caches():
    yield lambda: None
    if RELEASE >= (4, 36):
        yield transformers.DynamicCache


@pytest.mark.parametrize("flaw", [fails, looks_at_the_last])
def test_a_second_turn_is_fed_one_token_at_a_time(flaw):
    model = hurry(tiny(), flaw)
    for make in caches():
        first = turn(model, tokens(8), cache=make())
        history = joined(first.sequences, tokens(5, 2))
        second = turn(model, history, cache=first.past_key_values)
        assert last(second) == uncached(history)
        assert model.lengths[-9:] == [1] * 9
        assert second.past_key_values[0][0].shape[2] == 20


def test_a_failure_in_a_later_layer_leaves_no_trace():
    def one_only(_, args):
        assert args[0].shape[1] in (1, 8)

    model = watched(tiny())
    model.model.layers[1].mlp.register_forward_pre_hook(one_only)
    for make in [*caches(), lambda: kvcompat.SinkCache(64, 2)]:
        first = turn(model, tokens(8), cache=make())
        second = turn(model, tokens(3, 2), cache=first.past_key_values)
        assert (last(second), model.lengths[:5]) == (uncached(joined(first.sequences, tokens(3, 2))), [4, 1, 1, 1, 1])
        assert [keys.shape[2] for keys, _ in second.past_key_values] == [18] * 3


def test_a_real_error_surfaces_and_the_cache_stays_usable():
    def refuse(_, args):
        raise RuntimeError("out of order")

    model = watched(tiny())
    for make in caches():
        first = turn(model, tokens(8), cache=make())
        with model.model.layers[1].mlp.register_forward_pre_hook(refuse), pytest.raises(RuntimeError, match="of order"):
            turn(model, tokens(3, 2), cache=first.past_key_values)
        second = turn(model, tokens(3, 2), cache=first.past_key_values)
        assert last(second) == uncached(joined(first.sequences, tokens(3, 2)))


def test_prompt_lookup_on_such_a_forward():
    ids = torch.tensor([[*range(10, 30), 10]])
    assert last(turn(hurry(counting(tiny()), fails), ids, 9, prompt_lookup_num_tokens=4), 9) == [list(range(11, 20))]


@pytest.mark.parametrize("way", ["by_softmax", "by_is_causal", "by_padding", "right_softmax", "right_sdpa"])
def test_attention_that_leaves_out_the_mask_is_found_out(installed, way):
    model = watched(old_code("one_query").convert(tiny(), way))
    first = turn(model, tokens(8))
    history = joined(first.sequences, tokens(5, 2))
    second = turn(model, history, cache=first.past_key_values, output_scores=True)
    close(second.scores[0], tiny()(history).logits[:, -1])
    assert model.lengths == ([6, 1, 1, 1] if way.startswith("right") else [6] + [1] * 9)


def test_drafts_are_not_shown_to_one_another(installed):
    ids = joined(tokens(12), tokens(12)[:, :6])
    model = watched(old_code("one_query").convert(tiny(), "by_is_causal"))
    wanted = turn(model, ids, 8, output_scores=True)
    drafted = turn(model, ids, 8, prompt_lookup_num_tokens=4, output_scores=True)
    close(torch.stack(drafted.scores), torch.stack(wanted.scores))
    assert max(model.lengths[1:]) > 1  # it was offered drafts


def test_a_kernel_that_cannot_be_watched_is_judged_by_its_result(installed, monkeypatch):
    def elsewhere(scores, dim, **kwargs):
        return (scores - scores.logsumexp(dim, keepdim=True)).exp()

    for owner, name in ((torch, "softmax"), (torch.Tensor, "softmax"), (torch.nn.functional, "softmax")):
        monkeypatch.setattr(owner, name, elsewhere)
    for way, final in (("by_softmax", [1] * 9), ("right_softmax", [6, 1, 1, 1])):
        model = watched(old_code("one_query").convert(tiny(), way))
        first = turn(model, tokens(8))
        history = joined(first.sequences, tokens(5, 2))
        second = turn(model, history, cache=first.past_key_values, output_scores=True)
        close(second.scores[0], tiny()(history).logits[:, -1])
        assert model.lengths == [6, 3, 1, 1, 1, *final]
