"""Seeded sequences of calls, against the papers' definitions for each row alone."""

import copy
import io
import random

import pytest
import torch

import kvcompat
from tests.support.eviction import KINDS
from tests.support.models import close, generate, tiny, tokens
from tests.support.papers import HeavyHitters, Sinks

DEFINITIONS = {
    "sink": lambda model: Sinks(model, 8, 2),
    "h2o": lambda model: HeavyHitters(model, 3, 4),
    "rolling": lambda model: HeavyHitters(model, 3, 4, rolling=True),
}


class Conversation:
    def __init__(self, kind, seed):
        self.model, self.cache, self.random = (
            kvcompat.patch(tiny(num_hidden_layers=2)),
            KINDS[kind](),
            random.Random(seed),
        )
        self.rows, self.ids = [DEFINITIONS[kind](self.model) for _ in range(2)], tokens(0, rows=2)

    def new_tokens(self, count, padding):
        ids = tokens(count, self.random.randrange(1000), len(self.rows))
        return ids * torch.tensor([[self.random.random() >= padding for _ in row] for row in ids])

    def chunk(self, count=None):
        new = self.new_tokens(count or self.random.randint(2, 11), self.random.choice((0, 0.3)))
        self.ids = torch.cat((self.ids, new), 1)
        mask = self.random.choice((self.ids, new)) != 0
        logits = self.model(new, attention_mask=mask.long(), past_key_values=self.cache).logits
        for row, ids, found in zip(self.rows, new, logits, strict=True):
            if ids.any():
                close(found[ids != 0], row.feed(ids[ids != 0]))

    def steps(self):
        for _ in range(3):
            self.chunk(1)

    def turn(self):
        new = torch.cat((self.new_tokens(2, 0.3), self.new_tokens(2, 0)), 1)
        options = {"past_key_values": self.cache, "suppress_tokens": [0]}
        *_, answer = generate(self.model, torch.cat((self.ids, new), 1), 3, **options).tensor_split((-3,), 1)
        for row, ids, found in zip(self.rows, new, answer, strict=True):
            logits = torch.stack([row.feed(part)[-1] for part in (ids[ids != 0], found[:1], found[1:2])])
            assert found.tolist() == (logits[:, 1:].argmax(-1) + 1).tolist()
        self.ids = torch.cat((self.ids, new, answer[:, :2]), 1)

    def beams(self):
        chosen = self.random.choices(range(len(self.rows)), k=self.random.randint(1, 3))
        self.cache.reorder_cache(torch.tensor(chosen))
        self.rows = [copy.deepcopy(self.rows[row], {id(self.model): self.model}) for row in chosen]
        self.ids = self.ids[chosen]

    def fork(self):
        original, self.cache = self.cache, copy.deepcopy(self.cache)
        self.model(self.new_tokens(1, 0), past_key_values=original)

    def save(self):
        torch.save(self.cache, file := io.BytesIO())
        self.cache = torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", KINDS)
def test_any_sequence_of_calls(kind, seed):
    talk = Conversation(kind, seed)
    actions = [talk.chunk, talk.steps, talk.turn, talk.beams, talk.fork, talk.save]
    talk.random.choice(actions[:2])()
    for action in (*talk.random.sample(actions * 2, 12), talk.steps):
        action()
    assert talk.cache.seen == talk.ids.shape[1]
    assert not talk.cache.is_whole
