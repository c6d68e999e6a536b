"""The likely cause of a difference."""

import math
from dataclasses import replace

from kvcompat.cli.recording import RecordedCall
from kvcompat.cli.verdict import Difference

EXPLANATIONS = {
    "dtype": "The model computes in another precision. From 5.0, from_pretrained keeps the checkpoint's unless told.",
    "positions": "The same tokens are placed, or rotated, at other positions.",
    "cache length": "Tokens are evicted, kept or cropped differently.",
    "cache contents": "The cache is as long as before, but holds other keys or values.",
    "near tie": "Two tokens are within rounding of each other, so either release may pick either.",
    "rounding": "The gap is close to what rounding gives. Add --float32, or name a --tolerance.",
    "mask": "Other tokens count as padding.",
    "weights": "The models' weights differ. Random initialisation changes between releases, so load a checkpoint.",
    "sampling": "The runs have drawn different random numbers. Set a seed just before generating.",
    "decoding": "The logits agreed, but another token was picked. Compare the generation settings.",
    "inputs": "The model is given other input. Compare the tokenizer's output, and any files that the first run wrote.",
    "number of calls": "One run stops sooner. Compare the stopping rules, and any files that the first run wrote.",
    "not a number": "Only one run gives NaN or infinite logits.",
    "error": "The model raised in one run alone, and the program went on.",
    "loss": "The logits agree, but the loss is computed from them differently.",
    "patch": "This code changes a model in one run alone, so other inputs may give other results.",
    "hook": "The model's results agree, but a hook sees other values. Later releases return some without a tuple.",
    "outputs": "The logits agree, but another result does not.",
    "layer": "A layer that the program calls itself gives other values. Compare its inputs, mask and positions.",
    "computation": "The same tokens, positions and cache give other logits. Look at attention and its mask.",
}


def blame(difference: Difference, cause: str) -> Difference:
    return replace(difference, cause=cause, explanation=EXPLANATIONS[cause])


def of_length(old: RecordedCall | None, new: RecordedCall | None) -> Difference:
    first, second = ("another call" if call else "no further call" for call in (old, new))
    return blame(Difference("whether it is made", first, second), "number of calls")


def of_tokens(found: Difference, old: RecordedCall, new: RecordedCall, tie: Difference | None) -> Difference:
    if tie:
        return tie
    if not old.continues or (old.tokens and new.tokens and {len(old.tokens[0]), len(new.tokens[0])} != {1}):
        return blame(found, "inputs" if old.given == new.given else "cache length")
    return blame(found, "decoding" if old.generator == new.generator else "sampling")


def of_logits(
    found: Difference, old: RecordedCall, new: RecordedCall, deviation: float, tolerance: float
) -> Difference:
    if math.isnan(deviation):
        return blame(found, "not a number")
    if old.computed_in != new.computed_in and old.dtype == "float32":  # autocast; in half precision, logits are upcast
        return blame(found, "dtype")
    if not math.isclose(old.weights, new.weights, rel_tol=1e-5):
        return blame(found, "weights")
    if old.padding != new.padding:
        return blame(found, "mask")
    if not old.padding and _positions(old)[:1] != _positions(new)[:1]:
        return blame(found, "positions")
    if (layer := changed_layer(old, new, tolerance)) is not None:
        return blame(replace(found, what=f"{found.what}, from layer {layer}'s cache"), "cache contents")
    # In the first layer a value depends on its token alone, and a key on its position too.
    if _changes(old.newest, new.newest, tolerance) == [True, False]:
        return blame(found, "positions")
    return blame(found, "rounding" if deviation < 4 * tolerance else "computation")


def of_outputs(found: Difference, old: RecordedCall, new: RecordedCall) -> Difference:
    if not old.is_layer:
        return blame(found, "outputs")
    return blame(found, "layer" if math.isclose(old.weights, new.weights, rel_tol=1e-5) else "weights")


def changed_layer(old: RecordedCall, new: RecordedCall, tolerance: float) -> int | None:
    """The first layer that is given other keys or values."""
    layers = enumerate(zip(old.contents, new.contents, strict=False))
    return next((layer for layer, sums in layers if any(_changes(*sums, tolerance))), None)


def _changes(old: list[float], new: list[float], tolerance: float) -> list[bool]:
    slack = max(1e-3, 50 * tolerance)
    return [not math.isclose(*sums, rel_tol=1e-4, abs_tol=slack) for sums in zip(old, new, strict=False)]


def _positions(call: RecordedCall) -> list[list[int]]:
    """Those given, or else those that most models would take."""
    start = call.given[0] if call.given else 0
    return call.positions or [list(range(start, start + len(row))) for row in call.tokens or ()]
