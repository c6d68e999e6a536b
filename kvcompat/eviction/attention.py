"""Attention that leaves grouped heads grouped: the queries that share a key head become rows of one matrix.

Scores and weights are [batch * key heads, group * new, keys].
"""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import torch

from kvcompat.host.compiler import is_tracing

#: How many queries of a long input are scored at a time.
BLOCK = 64


class Scoring(NamedTuple):
    """How a layer turns a dot product into a weight."""

    scale: float
    #: No score goes beyond this, either way.
    cap: float | None = None
    #: For each query head, the score of a learned key that has no value.
    sink_logits: torch.Tensor | None = None


def blocks(length: int) -> Iterator[slice]:
    return (slice(start, min(start + BLOCK, length)) for start in range(0, length, BLOCK))


def cast(x: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """`x.to(like.dtype)`, without the call into torch where it would do nothing: a step makes hundreds."""
    return x if x.dtype is like.dtype else x.to(like.dtype)


def for_product(x: torch.Tensor) -> torch.Tensor:
    """Most CPUs convert half precision and multiply in less time than they multiply it."""
    return x.float() if x.dtype.itemsize < 4 and x.is_cpu else x


def as_rows(x: torch.Tensor) -> torch.Tensor:
    """Values for `mix`, from [batch, heads, tokens, size]."""
    return for_product(x).flatten(0, 1)


def as_columns(x: torch.Tensor) -> torch.Tensor:
    """Keys for `score`, likewise."""
    return as_rows(x).mT


@cache
@torch.inference_mode(False)
def _zero(dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.zeros((), dtype=dtype, device=device)


def score(queries: torch.Tensor, columns: torch.Tensor, scoring: Scoring) -> torch.Tensor:
    heads, size, _ = columns.shape
    queries = cast(queries, columns).reshape(heads, -1, size)
    unused = columns.new_zeros(()) if is_tracing() else _zero(columns.dtype, columns.device)
    scores = torch.baddbmm(unused, queries, columns, beta=0, alpha=scoring.scale)
    return scores if scoring.cap is None else scores.div_(scoring.cap).tanh_().mul_(scoring.cap)


def by_query(scores: torch.Tensor, like: torch.Tensor, new: int) -> torch.Tensor:
    """A view of scores as [batch, key heads, group, new, keys], with the first two sizes of `like`."""
    return scores.view(*like.shape[:2], -1, new, scores.shape[2])


def hide(scores: torch.Tensor, is_hidden: torch.Tensor) -> None:
    """Not with infinity, since a row of padding may see nothing at all."""
    scores.masked_fill_(is_hidden, torch.finfo(scores.dtype).min)


def weigh(scores: torch.Tensor, scoring: Scoring, new: int) -> torch.Tensor:
    weights = scores.softmax(-1, torch.float32)
    if (logits := scoring.sink_logits) is None:
        return weights
    totals = scores.float().logsumexp(-1).view(-1, len(logits), new)
    return weights.mul_((totals - logits[:, None]).sigmoid_().view(len(weights), -1, 1))


def mix(weights: torch.Tensor, rows: torch.Tensor, like: torch.Tensor, new: int) -> torch.Tensor:
    """[batch, new, query heads, size], as the host's attention functions give it. `like` is any values."""
    batch, _, _, size = like.shape
    mixed = cast(torch.bmm(cast(weights, rows), rows), like)
    return mixed.view(batch, 1, -1, size) if new == 1 else mixed.view(batch, -1, new, size).transpose(1, 2)
