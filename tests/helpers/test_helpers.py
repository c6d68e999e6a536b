"""What the fixtures do not reach: the helpers' refusals, and what they promise not to copy or change."""

import pytest
import torch
import transformers

from kvcompat import CompatError, helpers
from kvcompat.history import OLDEST_TARGET
from tests.migrate.run.lab import INSTALLED
from tests.support.models import tiny, tokens

pytestmark = pytest.mark.skipif(INSTALLED < OLDEST_TARGET, reason="migrated code needs transformers 4.56 or later")


def pair(tokens):
    return torch.rand(1, 2, tokens, 4), torch.rand(1, 2, tokens, 4)


def test_a_fork_shares_its_tensors_and_grows_alone():
    original = helpers.as_cache([pair(3)])
    fork = helpers.as_cache(original)
    assert helpers.as_pairs(fork)[0][0] is helpers.as_pairs(original)[0][0]
    fork.update(*pair(2), 0)
    assert (original.get_seq_length(), fork.get_seq_length()) == (3, 5)


def test_the_empty_layers_of_a_models_own_cache_are_not_pairs():
    cache = transformers.DynamicCache(config=transformers.LlamaConfig(num_hidden_layers=2))
    assert (helpers.as_pairs(cache), helpers.read_layer(cache, 1)) == ((), None)
    helpers.write_layer(cache, 0, pair(3))
    assert (len(helpers.as_pairs(cache)), cache.get_seq_length()) == (1, 3)


def test_a_window_that_has_dropped_tokens_is_refused():
    cache = transformers.DynamicCache(config=transformers.MistralConfig(num_hidden_layers=1, sliding_window=4))
    cache.update(*pair(6), 0)
    for helper in (helpers.as_pairs, helpers.keep_all_tokens):
        with pytest.raises(CompatError, match="3 positions for 6 tokens"):
            helper(cache)


def test_a_static_cache_cannot_evict():
    cache = transformers.StaticCache(config=transformers.LlamaConfig(num_hidden_layers=1), max_cache_len=8)
    assert helpers.max_cache_length(cache) == 8
    with pytest.raises(CompatError, match="StaticLayer"):
        helpers.write_layer(cache, 0, pair(3))


@pytest.mark.parametrize(
    "layer", [None, (torch.rand(2, 3, 4),) * 2, (*pair(3), torch.rand(1)), (pair(3)[0], pair(2)[0])]
)
def test_other_layouts_are_refused(layer):
    with pytest.raises(CompatError, match="a key and a value"):
        helpers.as_cache([layer])


@pytest.mark.parametrize(("length", "left"), [(9, 5), (2, 2), (0, 0), (-1, 4), (-9, 0)])
def test_cropping(length, left):
    assert helpers.crop_cache(helpers.as_cache([pair(5)]), length).get_seq_length() == left


def test_every_form_of_mask_hides_the_same_keys():
    hidden, cache = torch.zeros(1, 2, 8), helpers.as_cache([pair(2)])
    visible = torch.tensor([[[[False, True, True, False], [False, True, True, True]]]])
    for mask in (visible, torch.tensor([[0, 1, 1, 1]]), (~visible) * torch.finfo().min):
        assert torch.equal(helpers.additive_mask(mask, hidden, cache, 0) == 0, visible)
        assert torch.equal(helpers.padding_only(mask, hidden) == 0, visible[:, :, -1:])
    with pytest.raises(CompatError, match="attn_implementation"):
        helpers.additive_mask(object(), hidden, cache, 0)


def test_a_rotary_table_survives_being_built_on_the_meta_device():
    with torch.device("meta"):
        table = helpers.RotaryTable(4, 8, base=100)
    cos, _ = table(torch.zeros(1), seq_len=20)
    assert not table.state_dict()
    torch.testing.assert_close(cos[19], torch.tensor([19, 1.9, 19, 1.9]).cos())


def test_a_short_mask_leaves_the_rest_of_the_cache_visible():
    model, ids = tiny(), tokens(6)
    pairs = helpers.past_of(model(ids[:, :5]), "4.40")
    short = helpers.old_call(model, "4.40")(ids[:, 5:], past_key_values=pairs, attention_mask=torch.ones(1, 1))
    torch.testing.assert_close(short.logits, model(ids).logits[:, 5:], atol=1e-4, rtol=1e-4)


def test_generation_from_embeddings_begins_with_the_first_token_up_to_4_37():
    model = tiny()
    options = {"inputs_embeds": model.model.embed_tokens(tokens(4)), "max_new_tokens": 3, "bos_token_id": 7}
    old, new = (helpers.old_call(model.generate, release)(**options)[0].tolist() for release in ("4.37", "4.38"))
    assert old == [7, *new]


def test_a_patch_to_a_backend_class_runs_under_that_backend_alone():
    model, calls = tiny(), []
    attention = model.model.layers[0].self_attn
    stock = attention.__class__ = type("OwnAttention", (type(attention),), {})  # so that the real class stays as it is
    sdpa = helpers.backend_class(stock, "sdpa")
    sdpa.forward = lambda *args, **kwargs: calls.append(None) or stock.forward(*args, **kwargs)
    for backend, count in (("eager", 0), ("sdpa", 1)):
        model.config._attn_implementation = backend
        model(tokens(4))
        assert len(calls) == count


def test_an_unported_name_can_be_a_base_but_not_be_used():
    gone = helpers.unported("port it")
    derived = type(gone)("Derived", (gone,), {})
    for use in (gone, derived, lambda: gone.attribute, lambda: setattr(gone, "forward", None)):
        with pytest.raises(CompatError, match="port it"):
            use()


def test_rows_follow_changed_frequencies():
    changed, x = helpers.RotaryTable(8), torch.zeros(1)
    changed.inv_freq = changed.inv_freq / 2
    torch.testing.assert_close(changed(x, torch.tensor([[6]])), helpers.RotaryTable(8)(x, torch.tensor([[3]])))


def test_attention_that_is_built_without_its_index_finds_it():
    model, ids = tiny(), tokens(5)
    expected, old = model(ids, use_cache=True).logits, model.model.layers[1].self_attn

    class Mine(type(old)):
        def __init__(self, config):
            helpers.old_call(super().__init__, "4.33")(config)

    for build in (Mine, helpers.old_call(type(old), "4.33")):
        new = model.model.layers[1].self_attn = build(model.config).eval()
        new.load_state_dict(old.state_dict())
        assert torch.equal(model(ids, use_cache=True).logits, expected)
        assert new.layer_idx == 1
