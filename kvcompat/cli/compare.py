"""Finding the first call in which two runs part."""

import math
from collections.abc import Iterator
from dataclasses import replace

from kvcompat.cli import causes, functions, logits, values
from kvcompat.cli.recording import RecordedCall, Recording, Scores, side_by_side
from kvcompat.cli.verdict import Difference, Outcome, Verdict, counted
from kvcompat.errors import CompatError

#: How far rounding may move a logit, as a share of the largest one at its position. docs/cli.md has the measurements.
TOLERANCES = {"float16": 1e-2, "bfloat16": 6e-2}
FULL_PRECISION = 3e-5
#: A log-probability that moves further than this is no longer the same, however coarse the dtype.
MOST_MOVEMENT = 1.0


def compare(old: Recording, new: Recording, tolerance: float | None = None) -> Verdict:
    comparison = Comparison(tolerance)
    verdict = comparison.verdict
    verdict.old, verdict.new = old.title, new.title
    verdict.functions = functions.ran_in_one(old, new)
    found = next(filter(None, (comparison.add(*pair) for pair in side_by_side(old, new))), None)
    if difference := found or comparison.tie or _lone_patch(verdict, new.is_migrated):
        return replace(verdict, outcome=Outcome.DIFFERENT, difference=difference)
    if comparison.first_nan:
        raise CompatError(f"Call {comparison.first_nan} gives NaN or infinite logits in both runs.")
    if not comparison.has_scores:
        raise CompatError("No call of a model returned logits or hidden states. Every one raised, or returned neither.")
    return verdict


def _lone_patch(verdict: Verdict, is_migrated: bool) -> Difference | None:
    """A migration may add functions."""
    for it in verdict.functions:
        if it.is_patch and (it.old or not is_migrated):
            found = Difference(f"whether {it.name} runs", counted(it.old, "time"), counted(it.new, "time"))
            return causes.blame(found, "patch")
    return None


class Comparison:
    def __init__(self, tolerance: float | None) -> None:
        self._tolerance = tolerance
        self._generator: int | None = None  # as of the last call
        self._was_exact = False  # whether the last call's logits were equal to the bit
        self._movement = 0.0  # the most that a log-probability has moved, within the tolerance
        self.verdict = Verdict(Outcome.SAME)
        self.has_scores = False
        self.first_nan: int | None = None
        #: Set if the last call's logits agree and yet rank another token first.
        self.tie: Difference | None = None

    def add(self, old: RecordedCall | None, new: RecordedCall | None) -> Difference | None:
        number, either = self.verdict.calls + self.verdict.layer_calls + 1, old or new
        assert either is not None
        if self.tie and not (old and new and (old.continues or old.is_layer)):
            return self.tie  # no later call shows whether the program took that token
        if old is None or new is None:
            found: Difference | None = causes.of_length(old, new)
        else:
            found = self._inputs(old, new) or self._results(old, new, number)
        is_call = either.generated is None
        if found:
            return found if found is self.tie else replace(found, call=number - (not is_call), model=either.model)
        self.verdict.samples |= either.continues and self._generator not in (None, either.generator)
        self.verdict.calls += is_call and not either.is_layer
        self.verdict.layer_calls += either.is_layer
        self._generator = either.generator
        return None

    def _inputs(self, old: RecordedCall, new: RecordedCall) -> Difference | None:
        self.verdict.half_precision |= any(dtype in TOLERANCES for dtype in (old.dtype, *old.computed_in))
        if old.is_layer != new.is_layer:
            return causes.blame(Difference("what is called", old.model, new.model), "number of calls")
        if old.dtype != new.dtype:
            return causes.blame(Difference("dtype", str(old.dtype), str(new.dtype)), "dtype")
        for what, first, second in (
            ("the tokens fed", old.tokens, new.tokens),
            ("the tokens generated", old.generated, new.generated),
        ):
            if first != second:
                return causes.of_tokens(_first_unequal(what, first, second), old, new, self.tie)
        if old.is_drafted or new.is_drafted:
            return None
        if not _lengths_agree(old.given, new.given, old.window or new.window):
            return causes.blame(_lengths("the cache it is given", old.given, new.given), "cache length")
        if old.positions and new.positions and (rows := _unequal_positions(old.positions, new.positions)):
            return causes.blame(_first_unequal("positions", *rows), "positions")
        return None

    def _results(self, old: RecordedCall, new: RecordedCall, number: int) -> Difference | None:
        self.tie = self.tie if old.is_layer else None
        if (old.error is None) != (new.error is None):
            return causes.blame(Difference("its outcome", old.error or "returned", new.error or "returned"), "error")
        if old.stored and new.stored and not _lengths_agree(old.stored, new.stored, old.window or new.window):
            return causes.blame(_lengths("the cache it returns", old.stored, new.stored), "cache length")
        if any(call.is_drafted and not call.scores for call in (old, new)):
            return None  # no call scored this token in its final context
        if len(old.scores) != len(new.scores):
            return causes.blame(Difference("rows of logits", str(len(old.scores)), str(len(new.scores))), "inputs")

        tolerance = self._tolerance_for(old, new)
        self._was_exact = bool(old.scores)
        for place, first, second, is_last in _positions(old, new):
            if first is None or second is None:
                if first is second:
                    continue
                return causes.blame(
                    Difference(f"logits{place}", logits.describe(first), logits.describe(second)), "mask"
                )
            movement = logits.movement(first, second)
            self._was_exact &= first == second
            deviation = movement / logits.scale(first)
            if not logits.is_finite(first) and not logits.is_finite(second):
                self.first_nan = self.first_nan or number
            elif not deviation <= tolerance or (self._tolerance is None and movement > MOST_MOVEMENT):  # NaN too
                found = Difference(
                    f"logits{place}, by {deviation:.1e}", logits.describe(first), logits.describe(second)
                )
                return causes.of_logits(found, old, new, deviation, tolerance)
            else:
                self.has_scores, self.verdict.deviation = True, max(self.verdict.deviation, deviation)
                self._movement = max(self._movement, movement)
                if is_last and first[0][0] != second[0][0] and self.tie is None:
                    tie = Difference(
                        f"its leading token{place}", logits.describe(first), logits.describe(second), call=number
                    )
                    self.tie = causes.blame(replace(tie, model=old.model), "near tie")
        if not _losses_agree(old.loss, new.loss, tolerance):
            return causes.blame(Difference("its loss", str(old.loss), str(new.loss)), "loss")
        return self._values(old, new, number, values.allowed(tolerance, self._movement))

    def _values(self, old: RecordedCall, new: RecordedCall, number: int, tolerance: float) -> Difference | None:
        if found := values.of_outputs(old.values, new.values, tolerance, old.is_layer):
            return causes.of_outputs(found, old, new)
        if found := values.of_hooks(old.hooks, new.hooks, tolerance):
            return causes.blame(found, "hook")
        if old.is_layer and (first := next(filter(None, old.values.values()), None)):
            self.has_scores = True
            self.first_nan = self.first_nan or (number if first["nans"] else None)
        return None

    def _tolerance_for(self, old: RecordedCall, new: RecordedCall) -> float:
        """By the old run's precision alone, so that the new one cannot loosen it."""
        if old.generated is not None:  # its results are those of its calls
            return self.verdict.tolerance or 0
        natural = max(TOLERANCES.get(dtype or "", FULL_PRECISION) for dtype in (old.dtype, *old.computed_in))
        if self._was_exact and causes.changed_layer(old, new, FULL_PRECISION) is not None:
            natural = FULL_PRECISION  # the runs rounded alike until now, so it was not rounding that changed the cache
        tolerance = natural if self._tolerance is None else self._tolerance
        self.verdict.tolerance = max(self.verdict.tolerance or 0, tolerance)
        return tolerance


def _positions(old: RecordedCall, new: RecordedCall) -> Iterator[tuple[str, Scores | None, Scores | None, bool]]:
    """Counted from the end, since newer releases have `generate` ask only for the last."""
    for row, (firsts, seconds) in enumerate(zip(old.scores, new.scores, strict=True)):
        for index in range(-min(len(firsts), len(seconds)), 0):
            places = [f"row {row}"] * (len(old.scores) > 1) + [f"input {len(firsts) + index}"] * (len(firsts) > 1)
            yield f" ({', '.join(places)})" if places else "", firsts[index], seconds[index], index == -1


def _lengths_agree(old: list[int], new: list[int], window: int | None) -> bool:
    """Newer releases drop the tokens that have left a model's sliding window, which older ones kept and masked."""
    limit = window - 1 if isinstance(window, int) and window else math.inf
    return [min(length, limit) for length in old] == [min(length, limit) for length in new]


def _unequal_positions(old: list[list[int]], new: list[list[int]]) -> tuple[list[list[int]], list[list[int]]] | None:
    """One row may stand for all."""
    rows = max(len(old), len(new))
    old, new = (side * rows if len(side) == 1 else side for side in (old, new))
    return None if old == new else (old, new)


def _losses_agree(old: float | None, new: float | None, tolerance: float) -> bool:
    if old is None or new is None or math.isnan(old):
        return str(old) == str(new)
    return math.isclose(old, new, rel_tol=10 * tolerance, abs_tol=10 * tolerance)


def _lengths(what: str, old: list[int], new: list[int]) -> Difference:
    layer = next((index for index, pair in enumerate(zip(old, new, strict=False)) if pair[0] != pair[1]), None)
    if layer is None:
        first, second = (f"{len(side)} layers of {side[0]} tokens" if side else "empty" for side in (old, new))
        return Difference(what, first, second)
    return Difference(f"{what} (layer {layer})", f"{old[layer]} tokens", f"{new[layer]} tokens")


def _first_unequal(what: str, old: list[list[int]] | None, new: list[list[int]] | None) -> Difference:
    if old is None or new is None or len(old) != len(new):
        first, second = ("embeddings" if side is None else f"{len(side)} rows" for side in (old, new))
        return Difference(what, first, second)
    row = next(row for row in range(len(old)) if old[row] != new[row])
    pairs = zip(old[row], new[row], strict=False)
    index = next((index for index, (one, other) in enumerate(pairs) if one != other), min(len(old[row]), len(new[row])))
    start = max(0, index - 2)

    def excerpt(numbers: list[int]) -> str:
        shown = " ".join(map(str, numbers[start : index + 4]))
        is_whole = start == 0 and len(numbers) <= index + 4
        return f"[{shown}]" if is_whole else f"[{shown}], from index {start} of {len(numbers)}"

    return Difference(f"{what} (row {row})" if len(old) > 1 else what, excerpt(old[row]), excerpt(new[row]))
