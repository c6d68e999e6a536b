"""Whether an input that comes with a filled cache is the whole history, or only the new turn."""

from difflib import SequenceMatcher
from typing import Literal

import torch

from kvcompat.caches.token_log import PAD, UNKNOWN, TokenLog
from kvcompat.errors import CompatError

Reading = Literal["history", "new"]

_WAY_OUT = 'Pass cache_input="history" if it is the whole conversation, or cache_input="new" if it follows the cache.'
_LONG = 100


def rows_of(tokens: torch.Tensor) -> list[torch.Tensor]:
    return [row[row != PAD] for row in tokens.cpu()]


def agree(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """Place by place, as far as both reach. An unknown token is taken on trust."""
    width = min(first.shape[-1], second.shape[-1])
    first, second = first[..., :width], second[..., :width]
    return (first == second) | (((first == UNKNOWN) | (second == UNKNOWN)) & (first != PAD) & (second != PAD))


def leading(flags: torch.Tensor) -> int:
    return int(flags.cumprod(0).sum())


def read(log: TokenLog, tokens: torch.Tensor, bos: int | None) -> Reading:
    logged = log.tokens
    if (logged == UNKNOWN).any() or (tokens == UNKNOWN).any():
        return _by_length(log, tokens)
    readings = {_read_row(*rows, bos) for rows in zip(rows_of(logged), rows_of(tokens), strict=True)}
    if None in readings:
        raise CompatError(
            "The input does not continue the tokens that the cache was made from, and is too like them, or too long, "
            f"to be taken for a new turn. {_WAY_OUT}"
        )
    if len(readings) > 1:
        raise CompatError(f"Some rows of the input repeat the cached tokens, and others do not. {_WAY_OUT}")
    return "history" if "history" in readings else "new"


def _by_length(log: TokenLog, tokens: torch.Tensor) -> Reading:
    """As the old releases had it, where that is not a plain guess."""
    if tokens.shape[1] > log.seen:
        return "history"
    if tokens.shape[1] < log.seen and len(tokens) == 1:
        return "new"
    raise CompatError(
        f"The cache has seen {log.seen} tokens, which are not on record, and the input has {tokens.shape[1]}. "
        f"{_WAY_OUT} For a padded batch, pass the new tokens with a mask that covers the cache too."
    )


def _read_row(logged: torch.Tensor, row: torch.Tensor, bos: int | None) -> Reading | None:
    common = leading(agree(logged, row))
    if common == min(len(logged), len(row)) or 0 < common == len(logged) - 1:
        return "history"
    if _reappear(logged[common:].tolist(), row[common:].tolist()):
        return "history"
    shares_nothing = common == 0 or (common == 1 and row[0] == bos)
    return "new" if shares_nothing and len(row) <= len(logged) else None


def _reappear(later: list[int], rest: list[int]) -> bool:
    """Whether most of the tokens after the point of divergence come again, in order."""
    size = 1 if len(later) < _LONG else 3  # runs of three are rare, which keeps the matching near linear
    wanted, offered = (
        [tuple(tokens[start : start + size]) for start in range(len(tokens) - size + 1)]
        for tokens in (later, rest[: 2 * len(later) + 8])
    )
    *blocks, _ = SequenceMatcher(None, wanted, offered, autojunk=False).get_matching_blocks()
    if 2 * sum(block.size for block in blocks) <= len(wanted):
        return False
    # A new turn repeats a chat template's markup, but not the answer that came after it.
    return len(rest) > len(later) or len(wanted) - (blocks[-1].a + blocks[-1].size) <= 2
