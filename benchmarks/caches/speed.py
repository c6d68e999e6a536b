"""SinkCache and H2OCache beside other ways to decode, on SmolLM2-135M. docs/caches.md has the command.

The contenders take short turns, so that all meet the same machine load.
"""

import argparse
import contextlib
import functools
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil
import torch

import kvcompat
from benchmarks.caches.common import SINKS, load, seconds
from kvcompat.eviction.h2o import H2OCache
from kvcompat.eviction.sink import SinkCache

#: Each function of contenders.py, and the tox environment that it needs if not this one.
CONTENDERS = {
    "sink": None,
    "sink_unpatched": None,
    "h2o": None,
    "h2o_rolling": None,
    "sink_compiled": None,
    "h2o_compiled": None,
    "dynamic": None,
    "old_streaming": "hf4.33.0",
    "old_h2o": "hf4.33.0",
    "hosts_sink": "hf4.47.1",
    "kvpress": "kvpress",
    "kvpress_seldom": "kvpress",
}
OURS = ("sink", "h2o", "h2o_rolling", "sink_compiled", "h2o_compiled")
STEPS = 4

Timer = Callable[[int], float]


@contextlib.contextmanager
def worker(*command: Any) -> Iterator[Timer]:
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def time(budget: int) -> float:
            assert process.stdout
            print(budget, STEPS, file=process.stdin, flush=True)
            return float(process.stdout.readline())

        yield time


def ratio(times: list[float], baseline: list[float]) -> str:
    low, median, high = statistics.quantiles((a / b for a, b in zip(times, baseline, strict=True)), n=4)
    return f"{median:.2f} ({low:.2f}-{high:.2f})"


def compare(timers: dict[str, Timer], ours: tuple[str, ...], budget: int, rounds: int) -> None:
    times: dict[str, list[float]] = {name: [] for name in timers}
    for turn in range(rounds):
        for name in list(timers)[:: -1 if turn % 2 else 1]:
            times[name].append(timers[name](budget))
    print(f"\nbudget {budget}: ms a token, and that time over each of ours (median and quartiles)")
    print(f"{'':16}{'ms':>8}", *(f"{name:>18}" for name in ours))
    for name, own in times.items():
        ratios = (f"{ratio(own, times[other]):>18}" for other in ours)
        print(f"{name:16}{statistics.median(own) * 1000:8.1f}", *ratios, flush=True)


def storages(item: Any) -> dict[int, int]:
    """The address and the size of every tensor's memory that can be reached from it."""
    if isinstance(item, torch.Tensor):
        return {item.untyped_storage().data_ptr(): item.untyped_storage().nbytes()}
    members = item if isinstance(item, dict) else getattr(item, "__dict__", {})
    parts = item if isinstance(item, list | tuple) else members.values()
    return {address: size for part in parts for address, size in storages(part).items()}


def held_bytes(item: Any) -> int:
    return sum(storages(item).values())


def stays_flat(model: Any, make: Callable[[], Any], rounds: int) -> None:
    """Two caches are fed the same tokens by the model, one to the budget and one to ten times that."""
    young, old, process = make(), make(), psutil.Process()
    ids = torch.randint(model.config.vocab_size, (1, 10 * old.budget), generator=torch.Generator().manual_seed(0))
    parts, resident = ids.split(old.budget, 1), []
    for cache, part in ((young, parts[0]), *((old, part) for part in parts)):
        model.model(part, past_key_values=cache)
        model.model(part[:, :1], past_key_values=cache)
        resident.append(process.memory_info().rss)

    def decode(cache: Any) -> float:
        return seconds(lambda: model(ids[:, :1], past_key_values=cache))

    early, late = zip(*((decode(young), decode(old)) for _ in range(rounds * STEPS)), strict=True)
    tensors = sum(tensor.nbytes for pair in old for tensor in pair)
    print(
        f"{old}: at ten times the budget against once, time {ratio(list(late), list(early))}, "
        f"resident memory {resident[-1] / resident[1]:.3f}, cache {held_bytes(old) / held_bytes(young):.3f}; "
        f"cache over the budget's keys and values {held_bytes(old) / tensors:.3f}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--environments", type=Path, default=Path(".tox"), help="where tox keeps its environments")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--budgets", nargs="*", type=int, default=[512, 2048, 8192])
    parser.add_argument("--flat-budgets", nargs="*", type=int, default=[512], help="to run to ten times of")
    parser.add_argument("--rounds", type=int, default=12)
    options = parser.parse_args()

    with contextlib.ExitStack() as stack:
        timers = {}
        for name in options.contenders if options.budgets else ():
            environment = CONTENDERS[name]
            python = options.environments / environment / "bin" / "python" if environment else sys.executable
            timers[name] = stack.enter_context(worker(python, "-Wignore", "-m", "benchmarks.caches.contenders", name))
        for budget in options.budgets:
            compare(timers, tuple(name for name in OURS if name in timers), budget, options.rounds)

    for budget in options.flat_budgets:
        model, half = kvcompat.patch(load()), budget // 2
        print()
        for kind, *sizes in ((SinkCache, budget, SINKS), (H2OCache, half, half), (H2OCache, half, half, True)):
            stays_flat(model, functools.partial(kind, *sizes), options.rounds)


if __name__ == "__main__":
    main()
