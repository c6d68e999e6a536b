"""Attention that leaves grouped heads grouped: the queries that share a key head become rows of one matrix."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

#: How many queries of a long input are scored at a time.
BLOCK = 64
#: A score that softmax turns into nothing.
HIDDEN = float("-inf")


class Scoring(NamedTuple):
    """How a layer scores a key, beyond the dot product."""

    scale: float
    #: How many tokens the model itself looks at, the current one included.
    window: int | None = None
    #: ALiBi's, for each query head.
    slopes: torch.Tensor | None = None


def blocks(length: int) -> Iterator[slice]:
    return (slice(start, min(start + BLOCK, length)) for start in range(0, length, BLOCK))


def cast(x: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """`x.to(like.dtype)`, without the call into torch where it would do nothing: a step makes hundreds."""
    return x if x.dtype is like.dtype else x.to(like.dtype)


def for_product(x: torch.Tensor) -> torch.Tensor:
    """Most CPUs convert half precision and multiply in less time than they multiply it."""
    return x.float() if x.itemsize < 4 and x.is_cpu else x


def score(queries: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
    """From [batch, query heads, new, size], already scaled, to [batch, key heads, group * new, keys]."""
    keys = for_product(keys)
    batch, heads, _, size = keys.shape
    return cast(queries, keys).reshape(batch, heads, -1, size) @ keys.mT


def by_query(scores: torch.Tensor, new: int) -> torch.Tensor:
    """A view of scores as [batch, key heads, group, new, keys]."""
    return scores.unflatten(2, (-1, new))


def weigh(scores: torch.Tensor) -> torch.Tensor:
    return scores.softmax(-1, dtype=torch.float32)


def mix(weights: torch.Tensor, values: torch.Tensor, new: int) -> torch.Tensor:
    """Back to [batch, query heads, new, size]."""
    values = for_product(values)
    return (cast(weights, values) @ values).view(values.shape[0], -1, new, values.shape[3])
