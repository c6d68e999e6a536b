"""Measuring the gap between two runs' logits at one position."""

import math

from kvcompat.cli.recording import Scores

_VOCABULARY = 5  # fewer logits than this are labels or plain numbers
_SHIFT_ALLOWANCE = 20
_ROUNDING_OF_TOTAL = 2e-7


def is_finite(scores: Scores) -> bool:
    return math.isfinite(scores[2])


def movement(old: Scores, new: Scores) -> float:
    """The most that a leading token's log-probability is known to have moved."""
    if not (is_finite(old) and is_finite(new)):
        return math.nan
    (old_ids, old_values, old_total, _), (new_ids, new_values, new_total, _) = old, new
    olds, news = dict(zip(old_ids, old_values, strict=True)), dict(zip(new_ids, new_values, strict=True))
    # A token that leads in one run alone is, in the other, no higher than the last leader.
    pairs = [(olds.get(token, old_values[-1]), news.get(token, new_values[-1])) for token in olds | news]
    # Rounding moves all of a vocabulary's logits together far more than it moves them apart.
    shift = new_total - old_total if len(olds) >= _VOCABULARY else 0
    moves = [abs(second - first - shift) for first, second in pairs if math.isfinite(first) or math.isfinite(second)]
    return max(0, max(*moves, abs(shift) / _SHIFT_ALLOWANCE) - abs(old_total) * _ROUNDING_OF_TOTAL * bool(shift))


def scale(scores: Scores) -> float:
    """The largest logit. Those that a model has forced down, to rule tokens out, say nothing of rounding."""
    _, values, _, lowest = scores
    return max(abs(values[0]), abs(lowest) if lowest > -1e3 else 0, 1e-9)


def describe(scores: Scores | None) -> str:
    if scores is None:
        return "padding"
    leaders = (f"token {token}: {value:.7g}" for token, value in zip(scores[0][:3], scores[1], strict=False))
    return f"{', '.join(leaders)}; log-sum-exp {scores[2]:.7g}"
