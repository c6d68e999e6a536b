"""What the bridge costs on SmolLM2-135M. `scripts/tox run -e benchmark` runs it.

Each ratio comes from short runs that take turns, so that both sides meet the same machine load.
"""

import argparse
import contextlib
import itertools
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers

import kvcompat

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = torch.arange(100, 180)[None]
HEAVY, RECENT, NEW_TOKENS = 24, 40, 12
PROCESS_PAIRS = 6

Timed = tuple[float, str]  # seconds for each decoded token, and the tokens


def load(*, old_attention: bool = False) -> Any:
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL).float().eval()
    if old_attention:
        import heavy_hitter

        heavy_hitter.convert(model, HEAVY, RECENT)
    return model


def decode(model: Any) -> Timed:
    """Times `generate` from the end of the prompt's pass."""
    stamps: list[float] = []
    with model.register_forward_hook(lambda *_: stamps.append(time.process_time())):
        options = {"max_new_tokens": NEW_TOKENS + 1, "do_sample": False}
        tokens = model.generate(PROMPT, attention_mask=torch.ones_like(PROMPT), **options)
    return (stamps[-1] - stamps[0]) / (len(stamps) - 1), str(tokens[0, PROMPT.shape[1] :].tolist())


def take_turns(subject: Callable[[], Timed], baseline: Callable[[], Timed], rounds: int) -> list[tuple[float, float]]:
    if subject()[1] != baseline()[1]:
        raise SystemExit("The two sides give different tokens.")
    pairs = [(subject(), baseline()) if turn % 2 else (baseline(), subject())[::-1] for turn in range(rounds)]
    return [(ours[0], theirs[0]) for ours, theirs in pairs]


def report(title: str, pairs: list[tuple[float, float]]) -> None:
    low, median, high = statistics.quantiles((ours / theirs for ours, theirs in pairs), n=4)
    pace = statistics.median(theirs for _, theirs in pairs) * 1000
    print(f"{title}: {median:.3f} (quartiles {low:.3f}-{high:.3f}; baseline {pace:.1f} ms a token)", flush=True)


def stock_speed(rounds: int) -> None:
    model = load()

    def patched() -> Timed:
        with kvcompat.install():
            return decode(kvcompat.patch(model))

    def installed() -> Timed:
        with kvcompat.install():
            return decode(model)

    report("stock model, patched / untouched", take_turns(patched, lambda: decode(model), rounds))
    report("stock model, install() alone / untouched", take_turns(installed, lambda: decode(model), rounds))


def narrow_speed(rounds: int) -> None:
    """With layers so narrow that Python sets the pace."""
    sizes = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=32, **sizes)).eval()

    def loop() -> Timed:
        output, stamps = model(PROMPT[:, :8] % 64), []
        for _ in range(NEW_TOKENS * 2):
            output = model(output.logits[:, -1:].argmax(-1), cache=output.cache)
            stamps.append(time.process_time())
        return statistics.median(b - a for a, b in itertools.pairwise(stamps)), str(output.logits.tolist())

    def patched() -> Timed:
        with kvcompat.install():
            kvcompat.patch(model)
            return loop()

    def installed() -> Timed:
        with kvcompat.install():
            return loop()

    report("narrow model, patched / untouched", take_turns(patched, loop, rounds))
    report("narrow model, install() alone / untouched", take_turns(installed, loop, rounds))


@contextlib.contextmanager
def worker(python: str, side: str) -> Iterator[Callable[[], Timed]]:
    command = [python, "-W", "ignore", __file__, "--serve", side]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def run() -> Timed:
            assert process.stdout
            print(file=process.stdin, flush=True)
            seconds, tokens = process.stdout.readline().strip().split(" ", 1)
            return float(seconds), tokens

        yield run


def serve(side: str) -> None:
    if side == "bridged":
        kvcompat.install(written_for="4.33")
    model = load(old_attention=True)
    for _ in sys.stdin:
        print(*decode(model), flush=True)


def old_attention_speed(old_python: str, rounds: int) -> None:
    """Where a process's weights land in memory moves its speed by a few percent, so several pairs of them run."""
    pairs = []
    for _ in range(PROCESS_PAIRS):
        with worker(sys.executable, "bridged") as bridged, worker(old_python, "bare") as bare:
            pairs += take_turns(bridged, bare, rounds // PROCESS_PAIRS)
    report("old attention, bridged / bare on the old release", pairs)


def copies(model: Any) -> None:
    """Follows every key and value from the attention that returned it, to the caller, and back."""
    handed, returned = [], []

    def record(_: Any, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        handed.extend(kwargs["past_key_value"] or ())
        returned.extend(output[2])

    hooks = [layer.self_attn.register_forward_hook(record, with_kwargs=True) for layer in model.model.layers]
    past = model(PROMPT).past_key_values
    model(PROMPT[:, :1], past_key_values=past)
    for hook in hooks:
        hook.remove()
    trips = list(zip(returned, (tensor for pair in past for tensor in pair), handed, strict=False))
    copied = sum(len({tensor.data_ptr() for tensor in trip}) > 1 for trip in trips)
    print(f"key and value tensors copied: {copied} of {len(trips)}", flush=True)


def memory(model: Any, steps: int) -> None:
    process, resident, token, past = psutil.Process(), [], PROMPT, None
    for step in range(1, steps + 1):
        output = model(token, past_key_values=past)
        token, past = output.logits[:, -1:].argmax(-1), output.past_key_values
        if step % (steps // 10) == 0:
            resident.append(process.memory_info().rss / 2**20)
    print(
        f"resident memory, step {steps} / step {steps // 10}: {resident[-1] / resident[0]:.4f} "
        f"({resident[-1]:.1f} / {resident[0]:.1f} MiB; {past[0][0].shape[2]} tokens cached)"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--old-python", help="a Python that has transformers 4.33.0")
    parser.add_argument("--rounds", type=int, default=60)
    parser.add_argument("--steps", type=int, default=10_000, help="evicting steps for the memory figure")
    parser.add_argument("--serve", choices=("bridged", "bare"), help=argparse.SUPPRESS)
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if options.serve:
        serve(options.serve)
        return
    print(f"transformers {transformers.__version__}, torch {torch.__version__}, one thread, CPU time", flush=True)
    narrow_speed(options.rounds * 2)
    stock_speed(options.rounds)
    if options.old_python:
        old_attention_speed(options.old_python, options.rounds)
    kvcompat.install(written_for="4.33")
    model = load(old_attention=True)
    copies(model)
    memory(model, options.steps)


if __name__ == "__main__":
    main()
