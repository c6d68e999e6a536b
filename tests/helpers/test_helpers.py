"""What the fixtures do not reach: the helpers' refusals, and what they promise not to copy or change."""

import pytest
import torch
import transformers

from kvcompat import CompatError, helpers
from kvcompat.history import OLDEST_TARGET
from tests.migrate.run.lab import INSTALLED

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
