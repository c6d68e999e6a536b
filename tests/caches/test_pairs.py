"""Tuple caches in and out, against an uncached run of a model that was never patched."""

import copy
import io

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import kvcompat
from tests.support.models import (
    FAMILIES,
    LAYERS,
    RELEASE,
    close,
    count_inputs,
    fed,
    generate,
    old_code,
    padded,
    recompute,
    tiny,
    tokens,
)

needs_cache_classes = pytest.mark.skipif(RELEASE < (4, 36), reason="this release has no Cache")
returns_caches = pytest.mark.skipif(RELEASE < (4, 48), reason="this release's own Llama returns tuples")

FORMS = {
    "as_returned": lambda past: past,
    "tuples": lambda past: tuple((k, v) for k, v in past),
    "lists": lambda past: [[k, v] for k, v in past],
    "stacked_pairs": lambda past: [torch.stack(tuple(pair)) for pair in past],
    "one_tensor": lambda past: torch.stack([torch.stack(tuple(pair)) for pair in past]),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_every_form_continues_forward_and_generate(family):
    ids, stock = tokens(10), tiny(family)
    logits, hidden, continued = stock(ids).logits, stock.base_model(ids)[0], recompute(stock, ids)
    model = kvcompat.patch(tiny(family), written_for="4.33")
    past, counts = model(ids[:, :6]).past_key_values, count_inputs(model)
    for form in FORMS.values():
        close(model(ids[:, 6:], past_key_values=form(past)).logits, logits[:, 6:])
        close(model.base_model(ids[:, 6:], past_key_values=form(past))[0], hidden[:, 6:])
        assert torch.equal(generate(model, ids, past_key_values=form(past)), continued)
    assert counts == [4, 4, 4, 1, 1, 1, 1, 1] * len(FORMS)


@pytest.mark.parametrize("form", FORMS)
def test_old_attention_takes_every_form(form, shifted):
    ids = tokens(10)
    past = FORMS[form](shifted(ids[:, :6]).past_key_values)
    assert torch.equal(generate(shifted, ids, 3, past_key_values=past), recompute(tiny(), ids, 3))
    assert fed(shifted) == [6, 4, 1, 1]


@pytest.mark.parametrize("family", FAMILIES)
def test_patched_stock_model_generates_as_before(family):
    for options in ({}, {"num_beams": 3}):
        wanted = generate(tiny(family), padded(), **options)
        model = kvcompat.patch(tiny(family))
        counts = count_inputs(model)
        assert torch.equal(generate(model, padded(), **options), wanted)
        assert counts == [10, 1, 1, 1, 1, 1]
        kvcompat.uninstall()


def test_returned_cache_behaves_as_a_tuple_of_pairs():
    past = kvcompat.patch(tiny())(tokens(5)).past_key_values
    first, *others = past
    assert len(past) == LAYERS == len(others) + 1
    assert past[-1][1] is others[-1][1]
    assert past[0][0] is first[0]
    assert [k.shape for k, _ in past[1:]] == [(1, 2, 5, 8)] * 2
    assert len(past + past[:1]) == LAYERS + 1
    if RELEASE >= (4, 36):
        assert isinstance(past, transformers.DynamicCache)
        assert past.get_seq_length() == 5


@needs_cache_classes
def test_generate_returns_pairs_that_continue_after_eviction(heavy):
    whole = generate(heavy, tokens(10), 8)
    fed(heavy).clear()
    first = generate(heavy, tokens(10), 4, return_dict_in_generate=True)
    assert [k.shape[2] for k, _ in first.past_key_values] == [7] * LAYERS
    assert torch.equal(generate(heavy, first.sequences, 4, past_key_values=tuple(first.past_key_values)), whole)
    assert fed(heavy) == [10] + [1] * 7


def test_generate_takes_new_tokens_with_a_mask_for_all(shifted):
    ids = padded()
    mask = (ids != 0).long()
    past = shifted(ids[:, :7], attention_mask=mask[:, :7]).past_key_values
    got = generate(shifted, ids[:, 7:], attention_mask=mask, past_key_values=past)
    assert torch.equal(got, generate(tiny(), ids)[:, 7:])


def test_beams_repeat_a_given_cache(shifted):
    ids = tokens(10)
    got = generate(shifted, ids, num_beams=3, past_key_values=shifted(ids[:, :6]).past_key_values)
    assert torch.equal(got, generate(tiny(), ids, num_beams=3))
    assert fed(shifted)[:3] == [6, 4, 1]


@settings(max_examples=12, derandomize=True, deadline=None, database=None)
@given(cuts=st.sets(st.integers(1, 11), max_size=4), masks=st.sampled_from(["none", "whole", "new"]), old=st.booleans())
def test_any_chunking_gives_the_uncached_logits(cuts, masks, old):
    ids, model = tokens(12, rows=2), kvcompat.patch(tiny())
    wanted, past, pieces, seen = model(ids, use_cache=False).logits, None, [], 0
    if old:
        old_code("position_shift").convert(model)
    for chunk in ids.tensor_split(sorted(cuts), dim=1):
        seen += chunk.shape[1]
        mask = {"none": None, "whole": torch.ones(2, seen).long(), "new": torch.ones_like(chunk)}[masks]
        out = model(chunk, attention_mask=mask, past_key_values=past)
        past, pieces = out.past_key_values, [*pieces, out.logits]
    close(torch.cat(pieces, dim=1), wanted)


def test_install_alone_bridges_a_model_that_is_handed_tuples(installed):
    ids = tokens(8)
    past = tuple(kvcompat.patch(tiny())(ids[:, :5]).past_key_values)
    out = tiny()(ids[:, 5:], past_key_values=past)
    close(out.logits, tiny()(ids).logits[:, 5:])
    assert out.past_key_values[0][0].shape[2] == 8


# Whether a cache changes when it is passed.


def test_one_prefix_serves_many_continuations_of_old_attention(shifted):
    prefix = tokens(6)
    past = shifted(prefix).past_key_values
    for seed in (1, 2):
        ids = torch.cat([prefix, tokens(3, seed)], dim=1)
        close(shifted(ids[:, 6:], past_key_values=past).logits, tiny()(ids).logits[:, 6:])
    assert past[0][0].shape[2] == 6


@returns_caches
def test_later_code_has_its_cache_updated_in_place():
    model, ids = kvcompat.patch(tiny(), written_for="4.50"), tokens(9)
    cache = model(ids[:, :3]).past_key_values
    assert model(ids[:, 3:6], past_key_values=cache).past_key_values is cache
    close(model(ids[:, 6:], past_key_values=cache).logits, tiny()(ids).logits[:, 6:])
    generate(model, torch.cat([ids, tokens(1)], dim=1), 2, past_key_values=cache)
    assert cache.get_seq_length() == 11


@returns_caches
@pytest.mark.parametrize("evidence", ["attention_mask", "position_ids"])
@pytest.mark.parametrize("start", [3, 6])
def test_mask_or_positions_say_what_a_reused_cache_means(evidence, start):
    model, ids = kvcompat.patch(tiny()), tokens(9)
    cache = model(ids[:, :3]).past_key_values
    model(ids[:, 3:6], past_key_values=cache)
    hint = torch.ones_like(ids) if evidence == "attention_mask" else torch.arange(start, 9)[None]
    close(model(ids[:, start:], past_key_values=cache, **{evidence: hint}).logits, tiny()(ids).logits[:, start:])


@returns_caches
def test_reuse_without_evidence_names_written_for():
    model = kvcompat.patch(tiny())
    cache = model(tokens(3)).past_key_values
    model(tokens(2), past_key_values=cache)
    for reused in (cache, copy.deepcopy(cache)):
        with pytest.raises(kvcompat.CompatError, match="written_for"):
            model(tokens(2), past_key_values=reused)


@returns_caches
def test_calling_cache_methods_is_evidence_of_later_code():
    model, ids = kvcompat.patch(tiny()), tokens(9)
    cache = model(ids[:, :3]).past_key_values
    model(ids[:, 3:8], past_key_values=cache)
    cache.crop(-2)
    close(model(ids[:, 6:], past_key_values=cache).logits, tiny()(ids).logits[:, 6:])


@needs_cache_classes
def test_a_cache_that_the_caller_built_is_updated_in_place(shifted):
    ids, cache = tokens(9), transformers.DynamicCache()
    assert shifted(ids[:, :4], past_key_values=cache).past_key_values is cache
    close(shifted(ids[:, 4:8], past_key_values=cache).logits, tiny()(ids).logits[:, 4:8])
    assert torch.equal(generate(shifted, ids, 3, past_key_values=cache), recompute(tiny(), ids, 3))
    assert (cache.get_seq_length(), fed(shifted)) == (11, [4, 4, 1, 1, 1])


# What a slot may hold.


class Opaque:
    def __init__(self, pair):
        self.pair = pair


PACKINGS = {
    "three_items": (lambda k, v: (k, v, k.sum(-1)), lambda slot: slot[:2]),
    "tokens_first": (lambda k, v: (k.transpose(1, 2), v.transpose(1, 2)), lambda s: [x.transpose(1, 2) for x in s]),
}


def repack(model, pack, unpack, layers=slice(None)):
    """Returns the slots that the layers were handed, and those that they returned."""
    inner, handed, returned = old_code("position_shift").llama_forward, [], []

    def forward(self, hidden_states, attention_mask, position_ids, past_key_value, output_attentions, use_cache):
        handed.append(past_key_value)
        past = None if past_key_value is None else unpack(past_key_value)
        output, weights, present = inner(self, hidden_states, attention_mask, position_ids, past, False, True)
        returned.append(pack(*present))
        return output, weights, returned[-1]

    for layer in model.model.layers[layers]:
        layer.self_attn.forward = forward.__get__(layer.self_attn)
    kvcompat.patch(model, written_for="4.33")
    return handed, returned


@pytest.mark.parametrize("packing", PACKINGS)
def test_slots_come_back_as_they_were_returned(packing, installed):
    model = tiny()
    handed, returned = repack(model, *PACKINGS[packing])
    assert torch.equal(generate(model, padded()), generate(tiny(), padded()))
    assert len(handed) == 6 * LAYERS
    assert all(before is after for before, after in zip(returned, handed[LAYERS:], strict=False))
    assert torch.equal(generate(model, padded(), num_beams=2), generate(tiny(), padded(), num_beams=2))


def test_a_slot_may_be_the_users_own_object(installed):
    model = tiny()
    handed, returned = repack(model, lambda k, v: Opaque((k, v)), lambda slot: slot.pair, slice(1, None))
    assert torch.equal(generate(model, padded()), generate(tiny(), padded()))
    assert handed[2] is returned[0]


# Saving.


def test_saved_cache_loads_and_continues(heavy):
    ids, store = tokens(11), io.BytesIO()
    past = heavy(ids[:, :10]).past_key_values
    twin = copy.deepcopy(heavy)
    torch.save(past, store)
    store.seek(0)
    loaded = torch.load(store, weights_only=True)
    assert type(loaded) is type(past)
    assert torch.equal(generate(heavy, ids, past_key_values=loaded), generate(twin, ids, past_key_values=past))
    assert fed(heavy) == [10] + [1] * 6
