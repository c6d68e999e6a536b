"""What a dated program asks of a stock model, beyond what the drawn programs cover."""

import copy
from types import MethodType

import pytest
import torch
import transformers

import kvcompat
from tests.support.conversations import joined, last, needs_cache_classes, turn, uncached, watched
from tests.support.models import RELEASE, close, generate, padded, tiny, tokens
from tests.support.other_models import other

FIVE = pytest.mark.skipif(RELEASE < (5, 0), reason="this release still does it")


def test_a_walk_over_nested_tuples_reaches_the_cache():
    def trimmed(item):
        return tuple(map(trimmed, item)) if isinstance(item, tuple) else item[:, :, :5]

    kvcompat.install(written_for="4.33")
    model, ids = tiny(), tokens(8)
    past = trimmed(model(ids).past_key_values)
    close(model(ids[:, 5:], past_key_values=past).logits, model(ids, use_cache=False).logits[:, 5:])


@pytest.mark.skipif(RELEASE < (5, 24), reason="this release has no such keyword")
def test_a_returned_tuple_grows_for_code_that_names_it_as_the_host_does():
    kvcompat.install(written_for="4.33")
    model, ids = tiny(), tokens(8)
    cache, whole = model(ids[:, :5]).cache, model(ids, use_cache=False).logits
    for place in range(5, 8):
        close(model(ids[:, [place]], cache=cache).logits, whole[:, [place]])
    close(model(ids[:, 5:], past_key_values=cache).logits, whole[:, 5:])


@needs_cache_classes
def test_a_head_that_families_share_is_called_with_its_callers_date():
    kvcompat.install(written_for="4.36")
    model = transformers.LlamaForSequenceClassification(tiny().config).eval()
    outputs = model(tokens(5), output_attentions=True)
    assert (type(outputs.past_key_values), len(outputs.attentions)) == (tuple, 3)


@pytest.mark.skipif(RELEASE < (4, 44), reason="the date is later than this release")
def test_a_shallow_copy_with_lists_of_its_own_is_a_fork():
    kvcompat.install(written_for="4.44")
    model, ids = tiny(), tokens(8)
    cache = model(ids, past_key_values=transformers.DynamicCache()).past_key_values
    for ending in (tokens(3, 1), tokens(3, 2)):
        fork = copy.copy(cache)
        fork.key_cache, fork.value_cache = list(cache.key_cache), list(cache.value_cache)
        close(model(ending, past_key_values=fork).logits, model(joined(ids, ending)).logits[:, -3:])


@pytest.mark.skipif(RELEASE < (4, 44), reason="the date is later than this release")
def test_a_forward_of_ones_own_gets_an_empty_cache_first():
    kvcompat.install(written_for="4.44")
    model, seen = tiny(), []

    def forward(self, input_ids=None, past_key_values=None, **kwargs):
        seen.append(past_key_values.get_seq_length())
        return type(self).forward(self, input_ids, past_key_values=past_key_values, **kwargs)

    model.forward = MethodType(forward, model)
    assert (last(generate(model, tokens(5), 3), 3), seen) == (uncached(tokens(5), 3), [0, 5, 6])


@pytest.mark.skipif(RELEASE < (4, 37), reason="the date must be before this release")
def test_a_dated_caller_has_its_cache_trusted():
    kvcompat.install(written_for="4.36")
    model, ids = tiny(), tokens(8)
    similar = ids.clone()
    similar[0, 2] = 2
    got = generate(model, similar, 4, past_key_values=model(ids[:, :6]).past_key_values)
    assert last(got) == uncached(ids) != uncached(similar)


def test_a_turn_that_begins_like_the_conversation_does_not_replace_it():
    model = watched(tiny())
    first = turn(model, tokens(8))
    with pytest.raises(kvcompat.CompatError, match="cache_input"):
        turn(model, joined(tokens(8)[:, :3], torch.tensor([[2]])), cache=first.past_key_values)


def test_positions_count_tokens_after_padding_on_the_right():
    kvcompat.install(written_for="4.33")
    model, ids = tiny(), padded(8).flip(1)
    got = turn(model, ids, 2, output_scores=True)
    mask = torch.nn.functional.pad(ids != 0, (0, 1), value=True).long()
    positions = (mask.cumsum(1) - 1).masked_fill(mask == 0, 1)
    close(got.scores[1], model(got.sequences[:, :-1], attention_mask=mask, position_ids=positions).logits[:, -1])


def searching(model, ids):
    limit = transformers.StoppingCriteriaList([transformers.MaxLengthCriteria(10)])
    scorer = transformers.BeamSearchScorer(1, 3, ids.device)
    rows = ids.repeat(3, 1)
    return model.beam_search(rows, scorer, stopping_criteria=limit, attention_mask=torch.ones_like(rows))


@pytest.mark.parametrize("make", [tiny, lambda: other("bloom")])
def test_the_public_searches_agree_with_generate(make):
    wanted = generate(make(), tokens(5), 5, num_beams=3)
    kvcompat.install(written_for="4.33")
    model, ids = make(), tokens(5)
    assert torch.equal(generate(model, ids, 5, num_beams=3), wanted)
    assert torch.equal(searching(model, ids), wanted)
    limit = transformers.StoppingCriteriaList([transformers.MaxLengthCriteria(10)])
    options = {"top_k": 4, "penalty_alpha": 0.6, "attention_mask": torch.ones_like(ids), "pad_token_id": 0}
    assert torch.equal(
        model.contrastive_search(ids, stopping_criteria=limit, **options), generate(model, ids, 5, **options)
    )
    assert limit(wanted, None) is True


@needs_cache_classes
def test_a_turn_continues_from_the_cache_of_contrastive_search():
    kvcompat.install(written_for="4.36")
    model = watched(tiny())
    first = turn(model, tokens(6), top_k=3, penalty_alpha=0.6)
    assert first.past_key_values[0][0].shape[::2] == (1, 9)
    history = joined(first.sequences, tokens(3, 2))
    assert (last(turn(model, history, cache=first.past_key_values)), model.lengths[0]) == (uncached(history), 4)


def test_ones_own_beam_search_is_called_with_a_scorer():
    kvcompat.install(written_for="4.33")
    model, scorers = tiny(), []

    def beam_search(self, input_ids, beam_scorer, **kwargs):
        scorers.append(beam_scorer.num_beams)
        return transformers.GenerationMixin.beam_search(self, input_ids, beam_scorer, **kwargs)

    wanted = generate(model, tokens(4), num_beams=2)
    model.beam_search = MethodType(beam_search, model)
    assert (generate(model, tokens(4), num_beams=2).tolist(), scorers) == (wanted.tolist(), [2])


@FIVE
def test_current_code_gets_grouped_beams_with_no_download(installed):
    groups = generate(
        tiny(), tokens(5), 3, num_beams=2, num_beam_groups=2, diversity_penalty=99.0, num_return_sequences=2
    )
    assert uncached(tokens(5), 3)[0] in last(groups, 3)
    assert groups[0, 5] != groups[1, 5]


@pytest.mark.skipif(RELEASE < (4, 45), reason="this release has the same states for padding")
def test_contrastive_search_over_padding_is_refused():
    kvcompat.install(written_for="4.40")
    with pytest.raises(kvcompat.CompatError, match="one at a time"):
        generate(tiny(), padded(), top_k=4, penalty_alpha=0.6)


@FIVE
def test_a_head_mask_that_would_be_lost_is_refused():
    kvcompat.install(written_for="4.44")
    with pytest.raises(kvcompat.CompatError, match="ignores head_mask"):
        other("t5")(tokens(4), decoder_input_ids=tokens(2), head_mask=torch.zeros(4))


@pytest.mark.skipif(RELEASE < (4, 45), reason="this release has a table in each layer")
def test_a_table_that_was_made_in_half_precision_is_refused():
    kvcompat.install(written_for="4.33")
    with pytest.raises(kvcompat.CompatError, match="Name the dtype"):
        tiny("falcon").half()(tokens(4))


def test_a_generate_of_ones_own_can_set_itself_up():
    kvcompat.install(written_for="4.33")
    model, config = tiny(), transformers.GenerationConfig()
    model._validate_model_class()
    assert (config.num_beams, config.top_k, config.forced_decoder_ids) == (1, 50, None)
    assert torch.equal(model._prepare_attention_mask_for_generation(padded(), 0, 2), (padded() != 0).long())
    assert model._get_decoder_start_token_id(None, 7) == 7
    past = model(padded()).past_key_values
    assert torch.equal(type(model)._reorder_cache(past, torch.tensor([1, 0]))[0][0], past[0][0].flip(0))


@FIVE
def test_configs_keep_their_old_freedoms():
    kvcompat.install(written_for="4.44")

    class Settings(transformers.GenerationConfig):
        def __init__(self, **kwargs):
            self.rounds = kwargs.pop("rounds", 4)
            super().__init__(**kwargs)

        def validate(self, is_init=False):
            assert self.rounds

    class Whole(transformers.PretrainedConfig):
        is_composition = True
        strides: list = [2]  # noqa: RUF012

        def __init__(self, part, **kwargs):
            super().__init__(part=part, **kwargs)

    assert Settings.from_model_config(tiny().config).rounds == 4
    assert (Whole(3).to_diff_dict()["part"], Whole(3).strides) == (3, [2])


def test_a_tensor_with_two_names_can_be_saved_without_safetensors(tmp_path):
    kvcompat.install(written_for="4.33")

    class Twice(transformers.LlamaForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            self.words = self.model.embed_tokens

    with transformers.modeling_utils.no_init_weights(_enable=False):
        model = Twice(tiny().config).eval()
    model.save_pretrained(tmp_path, safe_serialization=False)
    close(Twice.from_pretrained(tmp_path)(tokens(4)).logits, model(tokens(4)).logits)
