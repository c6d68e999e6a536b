"""The ways to decode that speed.py compares. Each runs in a process of its own, on its own release.

A contender takes the model and a budget, and returns a function that decodes one token. Its cache starts full of random
keys and values: they cost as much to use as real ones, and a real prompt of 8,192 tokens would take minutes.
"""

import functools
import itertools
import sys
from collections.abc import Callable
from typing import Any

import torch
import transformers

import kvcompat
from benchmarks.caches.common import SINKS, load, seconds

Decode = Callable[[], Any]
TOKEN = torch.tensor([[504]])


def random_pairs(model: Any, length: int) -> list[tuple[torch.Tensor, torch.Tensor]]:
    config = model.config
    shape = 1, config.num_key_value_heads, length, config.hidden_size // config.num_attention_heads
    return [(torch.randn(shape), torch.randn(shape)) for _ in range(config.num_hidden_layers)]


def filled(cache: Any, model: Any, length: int, *arguments: Any) -> Any:
    for index, pair in enumerate(random_pairs(model, length)):
        cache.update(*pair, index, *arguments)
    return cache


def ours(model: Any, cache: Any, is_compiled: bool = False) -> Decode:
    kvcompat.patch(model)(TOKEN, past_key_values=cache)
    restore, (cls, record, _) = cache.__reduce_ex__(2)
    record["tally"] |= {"seen": cache.budget, "peaks": (cache.budget,)}
    for tensors, (keys, values) in zip(record["tensors"], random_pairs(model, cache.budget), strict=True):
        tensors.update(keys=keys, values=values)
        if "order" in tensors:  # as scattered as after a long text
            tensors.update(order=torch.rand(keys.shape[:3]).argsort(), scores=torch.rand(keys.shape[:3]))
    cache = restore(cls, record, {})
    model(TOKEN, past_key_values=cache)
    torch.compiler.reset()
    forward = torch.compile(model, fullgraph=True) if is_compiled else model
    return lambda: forward(TOKEN, past_key_values=cache)


def sink(model: Any, budget: int, is_compiled: bool = False) -> Decode:
    return ours(model, kvcompat.SinkCache(budget, SINKS), is_compiled)


def h2o(model: Any, budget: int, rolling: bool = False, is_compiled: bool = False) -> Decode:
    return ours(model, kvcompat.H2OCache(budget // 2, budget // 2, rolling), is_compiled)


h2o_rolling = functools.partial(h2o, rolling=True)
sink_compiled = functools.partial(sink, is_compiled=True)
h2o_compiled = functools.partial(h2o, is_compiled=True)


def sink_unpatched(model: Any, budget: int) -> Decode:
    from kvcompat.eviction.sink import SinkCache

    cache = filled(SinkCache(budget, SINKS, model.config), model, budget)
    return lambda: model(TOKEN, past_key_values=cache)


def dynamic(model: Any, budget: int) -> Decode:
    cache = filled(transformers.DynamicCache(), model, budget - 1)

    def decode() -> None:
        model(TOKEN, past_key_values=cache)
        cache.crop(-1)

    return decode


def with_tuples(model: Any, budget: int, evict: Callable[[Any], Any] = tuple) -> Decode:
    past: Any = random_pairs(model, budget)

    def decode() -> None:
        nonlocal past
        past = evict(model(TOKEN, past_key_values=past, use_cache=True).past_key_values)

    return decode


def old_streaming(model: Any, budget: int) -> Decode:
    from tests.support.fixtures import position_shift

    evict = functools.partial(position_shift.keep_sinks_and_window, sinks=SINKS, window=budget - SINKS)
    return with_tuples(position_shift.convert(model), budget, evict)


def old_h2o(model: Any, budget: int) -> Decode:
    from tests.support.fixtures import heavy_hitter

    for layer in heavy_hitter.convert(model, heavy=budget // 2, recent=budget // 2).model.layers:
        layer.self_attn.scores, layer.self_attn.padding = torch.rand(1, budget), torch.zeros(1, 1, 1, budget)
    return with_tuples(model, budget)


def hosts_sink(model: Any, budget: int) -> Decode:
    cos, sin = model.model.rotary_emb(torch.zeros(1), torch.arange(budget)[None])
    cache = filled(transformers.SinkCache(budget, SINKS), model, budget, {"cos": cos, "sin": sin})
    return lambda: model(TOKEN, past_key_values=cache)


def kvpress(model: Any, budget: int, interval: int = 1) -> Decode:
    from kvpress import DecodingPress, StreamingLLMPress

    press = DecodingPress(StreamingLLMPress(n_sink=SINKS), interval, budget, hidden_states_buffer_size=0)
    for layer in model.model.layers:
        layer.self_attn._forward_hooks.clear()
        layer.self_attn.register_forward_hook(press.forward_hook, with_kwargs=True)
    cache, positions = filled(transformers.DynamicCache(), model, budget), itertools.count(budget)
    return lambda: model(TOKEN, past_key_values=cache, position_ids=torch.tensor([[next(positions)]]))


def kvpress_seldom(model: Any, budget: int) -> Decode:
    """Its default interval. A run is shorter than that, so this leaves out the compression, and most of the excess."""
    return kvpress(model, budget, 512)


def serve(contender: Callable[[Any, int], Decode], model: Any) -> None:
    """Answers each line of "budget steps" with the CPU seconds for a token."""
    prepare = functools.lru_cache(1)(lambda budget: contender(model, budget))
    for line in sys.stdin:
        budget, steps = map(int, line.split())
        decode = prepare(budget)
        decode()  # the others have had the processor's caches since the last turn
        print(sum(seconds(decode) for _ in range(steps)) / steps, flush=True)


if __name__ == "__main__":
    serve(globals()[sys.argv[1]], load())
