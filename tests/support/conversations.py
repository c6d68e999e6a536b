"""Conversations with tiny models, and the uncached runs that they are checked against."""

import pytest
import torch

import kvcompat
from tests.support.models import RELEASE, generate, recompute, tiny

needs_cache_classes = pytest.mark.skipif(RELEASE < (4, 36), reason="this release has no Cache")


def watched(model):
    """Patches the model, and gives it `lengths`: how many tokens each of its calls has embedded."""
    model.lengths = []
    model.get_input_embeddings().register_forward_hook(lambda _, args, __: model.lengths.append(args[0].shape[-1]))
    return kvcompat.patch(model)


def turn(model, ids, count=4, cache=None, **options):
    getattr(model, "lengths", []).clear()
    return generate(model, ids, count, past_key_values=cache, return_dict_in_generate=True, **options)


def joined(*parts):
    return torch.cat(parts, dim=1)


def left_padded(rows):
    width = max(map(len, rows))
    return torch.tensor([[0] * (width - len(row)) + list(row) for row in rows])


def uncached(ids, count=4, model=None):
    """What follows each row, computed without its padding, a cache or kvcompat."""
    model = model or tiny()
    return [recompute(model, row[row != 0][None], count)[0, -count:].tolist() for row in ids]


def last(outputs, count=4):
    return getattr(outputs, "sequences", outputs)[:, -count:].tolist()


def counting(model):
    """Rewires a Llama to follow each token with the next higher one, so that every fitting draft is accepted."""
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.zero_()
        layer.mlp.down_proj.weight.zero_()
    model.model.norm.weight.fill_(1)
    embeddings = model.model.embed_tokens.weight
    model.lm_head.weight.copy_((embeddings / embeddings.norm(dim=1, keepdim=True)).roll(1, 0))
    return model


LOOKUP = {"prompt_lookup_num_tokens": 4}
# Every token occurs in it, so there is always a draft, and a random model rejects nearly all of them.
EVERYTHING = torch.arange(1, 61)[torch.randperm(60, generator=torch.Generator().manual_seed(0))][None]
LONG = {"max_position_embeddings": 128}


class Streamer:
    def __init__(self):
        self.tokens = []

    def put(self, tokens):
        self.tokens += tokens.flatten().tolist()

    def end(self):
        self.tokens.append("end")
