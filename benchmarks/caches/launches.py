"""A token's time where launching kernels sets the pace, as on a GPU, and a long prompt's."""

import argparse
import copy
import statistics
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import transformers

import kvcompat
from benchmarks.caches.common import SINKS, load, seconds
from benchmarks.caches.speed import ratio

#: The folder also has old code, which would date this module.
CURRENT = {"benchmarks": transformers.__version__}
BUDGET, STEPS, PROMPT = 256, 16, 4096
Turn = Callable[[], float]


def ours(budget: int) -> dict[str, Callable[[], Any]]:
    heavy = partial(kvcompat.H2OCache, budget // 2, budget // 2)
    return {"sink": partial(kvcompat.SinkCache, budget, SINKS), "h2o": heavy, "rolling": partial(heavy, rolling=True)}


def report(title: str, turns: dict[str, Turn], rounds: int) -> None:
    times: dict[str, list[float]] = {name: [] for name in turns}
    for index in range(rounds):
        for name in list(turns)[:: -1 if index % 2 else 1]:
            times[name].append(turns[name]())
    print(f"\n{title}: ms, and that time over the default cache's (median and quartiles)")
    for name, own in times.items():
        print(f"{name:20}{statistics.median(own) * 1000:10.2f}  {ratio(own, times['default'])}", flush=True)


def decoding(model: Any, make: Callable[[], Any], forward: Any, installs: bool = False) -> Turn:
    """Each turn reads a prompt that fills the budget, and then decodes."""

    def turn() -> float:
        with kvcompat.install(CURRENT) if installs else nullcontext():
            cache, ids = make(), torch.randint(model.config.vocab_size, (1, BUDGET + 2))
            (kvcompat.patch(model) if installs else model)(ids, cache=cache)
            return statistics.median(seconds(lambda: forward(ids[:, :1].clone(), cache=cache)) for _ in range(STEPS))

    return turn


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=(parts := ["eager", "compiled", "prompt"]), default=parts)
    parser.add_argument("--budgets", nargs="+", type=int, default=[512, 2048], help="for the prompt")
    parser.add_argument("--width", type=int, default=64, help="of the narrow model")
    parser.add_argument("--rounds", type=int, default=20)
    options, wide = parser.parse_args(), load()
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    sizes = {"vocab_size": 64, "hidden_size": options.width, "intermediate_size": options.width, **heads}
    stock = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=32, **sizes)).eval()
    model, default = copy.deepcopy(stock), {"default": decoding(stock, transformers.DynamicCache, stock)}

    if "eager" in options.parts:
        turns = {name: decoding(model, make, model, installs=True) for name, make in ours(BUDGET).items()}
        report("narrow model, a token", default | turns, options.rounds)
    kvcompat.install(CURRENT)
    kvcompat.patch(model)
    if "compiled" in options.parts:
        static = partial(transformers.StaticCache, config=stock.config, max_cache_len=BUDGET + 2 + STEPS)
        turns = {"static": decoding(stock, static, torch.compile(stock.forward, fullgraph=True))}
        forward = torch.compile(model.forward, fullgraph=True)
        turns |= {name: decoding(model, make, forward) for name, make in ours(BUDGET).items()}
        report("narrow model, a compiled token", default | turns, options.rounds)
    if "prompt" in options.parts:
        read = partial(kvcompat.patch(wide), torch.randint(wide.config.vocab_size, (1, PROMPT)), logits_to_keep=1)
        caches = {f"{name} {size}": make for size in options.budgets for name, make in ours(size).items()}
        turns = {
            name: lambda make=make: seconds(lambda: read(cache=make()))
            for name, make in ({"default": transformers.DynamicCache} | caches).items()
        }
        report(f"SmolLM2, a prompt of {PROMPT} tokens", turns, max(options.rounds // 8, 2))


if __name__ == "__main__":
    main()
