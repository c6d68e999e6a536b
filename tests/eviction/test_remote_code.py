"""A model with a modeling file of its own, which attends through the host's registry."""

import pytest
import torch
import transformers
from torch import nn
from transformers.modeling_outputs import BaseModelOutputWithPast

import kvcompat
from kvcompat import CompatError, H2OCache, SinkCache
from kvcompat.host.attention import ATTENTION_FUNCTIONS
from kvcompat.host.generation import CACHE_KEYWORD
from tests.support.eviction import CALLS, randomised
from tests.support.models import VOCABULARY, close, tokens

pytestmark = pytest.mark.skipif(ATTENTION_FUNCTIONS is None, reason="the host has no registry")
IDS = tokens(sum(CALLS))


def eager_attention_forward(module, query, key, value, attention_mask, scaling, **kwargs):
    scores = query @ key.mT * scaling + attention_mask
    weights = scores.sigmoid() if module.quirk == "sigmoid" else scores.softmax(-1)
    return (weights @ value).transpose(1, 2), weights


class Attention(nn.Module):
    """It turns neighbours, backwards, in the last half of each head."""

    def __init__(self, config):
        super().__init__()
        self.config, self.quirk, self.qkv = config, config.quirk, nn.Linear(16, 48)
        self.register_buffer("inv_freq", torch.tensor([0.7, 0.02]))

    def forward(self, hidden, positions, mask, cache):
        query, key, value = self.qkv(hidden).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        angles = -(positions[:, None, :, None] ** (2 if self.quirk == "squares" else 1)) * self.inv_freq
        phases = torch.polar(torch.ones_like(angles), angles)
        query, key = (
            torch.cat((x[..., :4], (x[..., 4:].contiguous().view(torch.complex64) * phases).view(torch.float32)), -1)
            for x in (query, key)
        )
        if self.quirk == "warms" and cache is not None:
            query = query * (1 + cache.get_seq_length() // 32)
        backend = self.config._attn_implementation
        attend = eager_attention_forward if backend == "eager" else ATTENTION_FUNCTIONS[backend]
        return attend(self, query, key, value, mask, scaling=0.3)[0].flatten(2)


class Config(transformers.PretrainedConfig):
    model_type = "turning"


class Decoder(transformers.PreTrainedModel):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        self.embedding, self.attention = nn.Embedding(VOCABULARY, 16), Attention(config)

    def forward(self, input_ids, attention_mask=None, position_ids=None, past_key_values=None, use_cache=None):
        hidden, length = self.embedding(input_ids), input_ids.shape[1]
        first = self.config.quirk == "offset"
        positions = torch.arange(first, first + length)[None] if position_ids is None else position_ids
        mask = torch.full((1, 1, length, length), -1e9).triu(3 if self.config.quirk == "peeks" else 1)
        return BaseModelOutputWithPast(hidden + self.attention(hidden, positions, mask, past_key_values))


def build(quirk=None):
    config = Config(quirk=quirk, vocab_size=VOCABULARY, max_position_embeddings=64, attn_implementation="eager")
    return kvcompat.patch(randomised(Decoder(config)))


def read(model, cache, calls=CALLS):
    results = [model(part, past_key_values=cache) for part in IDS.split(calls, 1)]
    assert all(result[CACHE_KEYWORD] is cache for result in results)
    return torch.cat([result[0] for result in results], 1)


def test_equals_recomputing_on_what_is_kept():
    model, ends = build(), range(1, IDS.shape[1] + 1)
    kept = (torch.cat((IDS[:, : min(2, end)], IDS[:, max(2, end - 6) : end]), 1) for end in ends)
    close(read(model, SinkCache(8, 2)), torch.stack([model(ids)[0][:, -1] for ids in kept], 1))
    close(read(model, H2OCache(20, 20, rolling=True)), model(IDS)[0])


@pytest.mark.parametrize(
    ("quirk", "reason"),
    [
        ("sigmoid", "computes something else in Attention"),
        ("peeks", "a mask that says more than order"),
        ("warms", "takes positions or other state from its cache"),
        ("offset", "does not count its positions from zero"),
    ],
)
def test_what_a_cache_would_get_wrong_is_refused(quirk, reason):
    with pytest.raises(CompatError, match=reason):
        read(build(quirk), H2OCache(3, 4))


def test_keys_that_cannot_be_moved_can_still_stay():
    model = build("squares")
    with pytest.raises(CompatError, match="rotates its keys in an unknown way"):
        read(model, SinkCache(8, 2))
    close(read(model, H2OCache(20, 20)), model(IDS)[0])
