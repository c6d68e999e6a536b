"""Comparing the tensors that are not logits, by their sketches: other outputs, and what hooks read."""

import math
from collections import defaultdict

from kvcompat.cli.recording import HookRun, Sketch, Sketches
from kvcompat.cli.verdict import Difference

_SLACK, _LEAST, _MOST_FOR_NOISE = 4, 1e-3, 1e-2


def allowed(tolerance: float, movement: float) -> float:
    """How far a sketch may move, as a share of its norm. That is a noisier measure than a logit's `tolerance`.

    Some models, such as Pythia, magnify rounding. It shows in the `movement` of log-probabilities that were accepted.
    """
    return max(_SLACK * tolerance, _LEAST, min(10 * movement, _MOST_FOR_NOISE))


def of_outputs(old: Sketches, new: Sketches, tolerance: float, is_layer: bool) -> Difference | None:
    """A migrated caller gets no cache from a layer, and so the layer's tuple may be shorter."""
    for path, first in old.items():
        if first and (path in new or not is_layer) and (found := _between(path, first, new.get(path), tolerance)):
            return found
    return None


def of_hooks(old: list[HookRun], new: list[HookRun], tolerance: float) -> Difference | None:
    runs: dict[str, tuple[list[HookRun], list[HookRun]]] = defaultdict(lambda: ([], []))
    for side, hooks in enumerate((old, new)):
        for hook in hooks:
            runs[hook["name"]][side].append(hook)
    for name, (firsts, seconds) in runs.items():
        if len(firsts) != len(seconds):
            return Difference(f"how often the hook {name} runs", f"{len(firsts)} times", f"{len(seconds)} times")
        for number, (first, second) in enumerate(zip(firsts, seconds, strict=True), 1):
            if found := _of_hook(f"what the hook {name} reads (run {number})", first, second, tolerance):
                return found
    return None


def _of_hook(what: str, old: HookRun, new: HookRun, tolerance: float) -> Difference | None:
    """Given something of another form, a hook may still take the same from it, such as the last position."""
    doubt, is_unwrapped = None, False
    for path, first in old["given"].items():
        second = new["given"].get(path)
        if first and not second and (second := new["given"].get(path.removesuffix("[0]"))):
            is_unwrapped = True
        if first and (found := _between(f"{what}, {path}", first, second, tolerance)):
            if second and first["shape"] == second["shape"]:
                return found
            doubt = doubt or found
    if not (doubt or is_unwrapped) or old["replaces"]:  # what a hook returns shows in the model's results
        return None
    if old["computed"] is None and new["computed"] is None:
        return doubt
    return _between(f"{what}, as last computed", old["computed"], new["computed"], tolerance)


def _between(what: str, old: Sketch | None, new: Sketch | None, tolerance: float) -> Difference | None:
    if old is None or new is None or (old["shape"], old["nans"]) != (new["shape"], new["nans"]):
        return Difference(what, _describe(old), _describe(new))
    deviation = max((_deviation(*pair) for pair in zip(old["groups"], new["groups"], strict=False)), default=0)
    if deviation <= tolerance:
        return None
    return Difference(f"{what}, by {deviation:.1e}", _describe(old), _describe(new))


def _deviation(old: list[float], new: list[float]) -> float:
    return max(abs(first - second) for first, second in zip(old, new, strict=True)) / max(old[0], new[0], 1e-9)


def _describe(sketch: Sketch | None) -> str:
    if sketch is None:
        return "no tensor"
    norm, checksum = math.hypot(*(it[0] for it in sketch["groups"])), sum(it[1] for it in sketch["groups"])
    nans = f", {sketch['nans']} NaN" if sketch["nans"] else ""
    return f"shape {sketch['shape']}, norm {norm:.7g}, checksum {checksum:.7g}{nans}"
