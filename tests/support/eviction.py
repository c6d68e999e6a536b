import pytest
import torch
import transformers

from kvcompat.eviction.h2o import H2OCache
from kvcompat.eviction.sink import SinkCache
from kvcompat.eviction.tally import Counter
from tests.support.models import FAMILIES, RELEASE, VOCABULARY, tiny

ROTARY = [name for name in FAMILIES if name not in ("opt", "gpt2")]

KINDS = {
    "sink": lambda: SinkCache(8, 2),
    "h2o": lambda: H2OCache(3, 4),
    "rolling": lambda: H2OCache(3, 4, rolling=True),
}
each_kind = pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)

_EAGER = {"attn_implementation": "eager"} if RELEASE >= (4, 36) else {}

#: A prompt, single tokens past the budget, a short turn, and a turn that is longer than the budget.
CALLS = (3, *[1] * 9, 4, 1, 1, 13, 1, 1, 1)


def one_layer(family="llama", backend=None, **settings):
    return tiny(family, backend, **{"n_layer" if family == "gpt2" else "num_hidden_layers": 1}, **settings)


def seeded(family, **settings):
    """A tiny model of any family, with eager attention and norms that are not all ones."""
    special = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(family, **special, **settings)
    return randomised(transformers.AutoModelForCausalLM.from_config(config, **_EAGER))


def randomised(model):
    random = torch.Generator().manual_seed(0)
    for weight in model.requires_grad_(False).parameters():
        weight.normal_(weight.dim() == 1, 0.25, generator=random)
    return model.eval()


def feed(model, cache, ids, calls=1, mask=None):
    """The logits of a hand-written loop, which passes no positions."""
    logits, end = [], cache.seen
    for part in ids.split(calls, 1):
        end += part.shape[1]
        outputs = model(part, past_key_values=cache, attention_mask=None if mask is None else mask[:, :end])
        assert outputs.past_key_values is cache
        logits.append(outputs.logits)
    return torch.cat(logits, 1)


def on_what_is_kept(model, ids, window=8, sinks=2):
    """With one layer, a sink cache equals recomputing on the tokens that it keeps."""
    starts = ((max(sinks, end - window + sinks), end) for end in range(1, ids.shape[1] + 1))
    views = (torch.cat([ids[:, : min(sinks, end)], ids[:, start:end]], 1) for start, end in starts)
    return torch.stack([model(view, use_cache=False).logits[:, -1] for view in views], 1)


def scaling(kind, **settings):
    return {"rope_scaling": {"type" if kind in ("linear", "dynamic") else "rope_type": kind, "factor": 2.0, **settings}}


def skip_ahead(cache, tokens):
    """As if that many more had gone by."""
    tally = cache._counter.tally
    cache._counter = Counter(tally.after(tokens, [[]] * len(tally.gaps)), torch.device("cpu"))
