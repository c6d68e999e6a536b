"""Perplexity and time per token along a long text, for four caches. `scripts/tox run -e plot-caches` draws it.

The text is the part of Python's language reference that ships with Python for `help()`, by the Python Software
Foundation and under its licence.
"""

import argparse
import math
import statistics
from dataclasses import dataclass, field
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from matplotlib.figure import Figure

import kvcompat
from benchmarks.caches.common import MODEL, SINKS, load, seconds

TIMED = 12


@dataclass
class Curve:
    cache: Any
    #: Tokens for a call. H2O evicts after each call, and the others give the same result however they are fed.
    call_size: int = 512
    losses: list[float] = field(default_factory=list)
    times: list[float] = field(default_factory=list)

    def read(self, model: Any, ids: torch.Tensor, columns: range) -> None:
        logits = model(ids[None, columns], past_key_values=self.cache).logits[0]
        targets = ids[columns.start + 1 : columns.stop + 1]
        self.losses += torch.nn.functional.cross_entropy(logits, targets, reduction="none").tolist()

    def read_timed(self, model: Any, ids: torch.Tensor, column: int) -> None:
        self.times.append(seconds(lambda: self.read(model, ids, range(column, column + 1))))

    def perplexities(self, stretch: int) -> list[float]:
        return [math.exp(statistics.mean(part)) for part in _parts(self.losses, stretch)]

    def milliseconds(self) -> list[float]:
        return [1000 * statistics.median(part) for part in _parts(self.times, TIMED)]


def _parts(values: list[float], size: int) -> list[list[float]]:
    return [values[start : start + size] for start in range(0, len(values), size)]


def measure(model: Any, ids: torch.Tensor, curves: dict[str, Curve], stretch: int) -> None:
    """The caches take turns over the last tokens of each stretch, which are the ones that are timed."""
    for stop in range(stretch, len(ids), stretch):
        for curve in curves.values():
            for start in range(stop - stretch, stop - TIMED, curve.call_size):
                curve.read(model, ids, range(start, min(start + curve.call_size, stop - TIMED)))
        for column in range(stop - TIMED, stop):
            for curve in curves.values():
                curve.read_timed(model, ids, column)
        latest = (f"{c.perplexities(stretch)[-1]:.1f} in {c.milliseconds()[-1]:.0f} ms" for c in curves.values())
        print(stop, *latest, sep="\t", flush=True)


def draw(curves: dict[str, Curve], stretch: int, trained: int, path: str) -> None:
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    quality, speed = figure.subplots(1, 2)
    for (name, curve), marker in zip(curves.items(), "osD^", strict=True):
        ends = range(stretch, len(curve.losses) + 1, stretch)
        quality.semilogy(ends, curve.perplexities(stretch), marker=marker, markersize=3.5, label=name)
        speed.plot(ends, curve.milliseconds(), marker=marker, markersize=3.5)
    quality.set_ylabel(f"perplexity of the last {stretch} tokens")
    speed.set(ylabel="CPU ms for a token", ylim=0)
    for axes in (quality, speed):
        axes.axvline(trained, color="grey", linestyle=":", label="trained length" if axes is quality else None)
        axes.set_xlabel("tokens read")
        axes.grid(alpha=0.3)
    figure.legend(loc="outside upper center", ncols=5, frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", type=int, default=1024)
    parser.add_argument("--stretch", type=int, default=512, help="tokens for each point")
    parser.add_argument("--output", default="docs/caches.png")
    options = parser.parse_args()
    model, budget = kvcompat.patch(load()), options.budget
    text = "\n".join(topics[name] for name in sorted(topics))
    ids = torch.tensor(transformers.AutoTokenizer.from_pretrained(MODEL)(text).input_ids[: 10 * budget + 1])
    curves = {
        "full cache": Curve(transformers.DynamicCache()),
        "plain window": Curve(kvcompat.SinkCache(budget, 0)),
        "sinks": Curve(kvcompat.SinkCache(budget, SINKS)),
        "H2O, rolling": Curve(kvcompat.H2OCache(budget // 2, budget // 2, rolling=True), call_size=25),
    }
    print("tokens", *curves, sep="\t")
    measure(model, ids, curves, options.stretch)
    trained = model.config.max_position_embeddings
    draw(curves, options.stretch, trained, options.output)
    for name, curve in curves.items():
        parts = {"from the budget to the trained length": curve.losses[budget:trained], "after": curve.losses[trained:]}
        print(
            name, *(f"{span}: {math.exp(statistics.mean(part)):.2f}" for span, part in parts.items() if part), sep="; "
        )


if __name__ == "__main__":
    main()
