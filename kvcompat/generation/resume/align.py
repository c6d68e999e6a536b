"""Bring a filled cache and a new input into line, so that only what is not cached is computed."""

from dataclasses import dataclass
from typing import Any

import torch

from kvcompat.caches.crop import cut
from kvcompat.caches.forms import is_object, reported_length, stored_length
from kvcompat.caches.pairs import PairCache, first_keys, is_pair
from kvcompat.caches.token_log import PAD, UNKNOWN, TokenLog, read_log
from kvcompat.errors import CompatError
from kvcompat.eviction.bounded import BoundedCache
from kvcompat.generation.conventions import Conventions
from kvcompat.generation.loop.rows import select_rows
from kvcompat.generation.loop.undo import is_reversible, tracks_tokens
from kvcompat.generation.request import Request
from kvcompat.generation.resume.matching import agree, leading, read, rows_of
from kvcompat.history import FEEDS_ALL_NEW_TOKENS
from kvcompat.host import layers as host_layers
from kvcompat.host.cache import is_plain, read_pairs, write_pairs


@dataclass
class Turn:
    cache: Any
    #: The whole conversation, in the cache's columns. What it has not seen is to be fed.
    log: TokenLog
    #: Whether those columns are the input's own.
    is_as_given: bool
    #: Whether the cache is still as the caller gave it.
    is_untouched: bool


def begin(request: Request, conventions: Conventions, cache: Any) -> Turn:
    tokens, mask, recalled = request.tokens(), request.mask, read_log(cache)
    log = recalled or TokenLog.blank(_rows_in(cache, request, len(tokens)), reported_length(cache), tokens.device)
    rows, rows_before = _rows_for(log, request, len(tokens)), log.rows
    log = log if rows is None else log.with_rows(rows)

    if mask is not None and mask.shape[1] > tokens.shape[1]:
        history = _under_mask(log, tokens, mask, cache)
        log = TokenLog((history[:, : log.seen],), log.seen, log.offset)
    elif _is_trusted(request, conventions, log, tokens):
        history, log = tokens, TokenLog((tokens[:, : log.seen],), log.seen, log.offset)
    elif (request.cache_input or read(log, tokens, request.setting("bos_token_id"))) == "history":
        history = tokens
        if not recalled:
            log = TokenLog((torch.cat((tokens, log.tokens), dim=1)[:, : log.seen],), log.seen)
    else:
        turns = zip(rows_of(log.tokens), rows_of(tokens), strict=True)
        history = _left_padded([torch.cat(pair) for pair in turns]).to(tokens.device)
    if (history == PAD).all(1).any():
        raise CompatError("A row of the input has no tokens.")

    if not _has_room(request, cache, history, is_as_given=history is tokens):
        return Turn(None, TokenLog((history,), 0), history is tokens, is_untouched=False)
    if rows is not None:
        cache = select_rows(request.model, cache, rows, rows_before)
    turn = _Alignment(request, conventions, cache, log, history).result()
    turn.is_as_given = history is tokens and turn.is_as_given
    return turn


def _is_trusted(request: Request, conventions: Conventions, log: TokenLog, tokens: torch.Tensor) -> bool:
    """Old releases took a cache for the beginning of any longer input, whatever tokens it was made from."""
    caller = conventions.caller
    if not (caller.is_old and caller.release) or request.cache_input or tokens.shape[1] <= log.seen:
        return False
    if caller.is_before(FEEDS_ALL_NEW_TOKENS) and tokens.shape[1] > log.seen + 1:
        return False
    logged = log.tokens[:, : log.seen].to(tokens.device)
    return torch.equal(logged == PAD, tokens[:, : log.seen] == PAD)


def _has_room(request: Request, cache: Any, history: torch.Tensor, is_as_given: bool) -> bool:
    """False for a static cache that `generate` sized for one call, and that can be replaced."""
    room = host_layers.capacity(cache) if is_object(cache) else host_layers.UNLIMITED
    if room >= history.shape[1] + (request.setting("max_new_tokens") or 1) - 1:
        return True
    can_replace = is_as_given or not (request.setting("cache_implementation") or (history == UNKNOWN).any())
    if can_replace and cache is getattr(request.model, "_cache", None):
        return False
    raise CompatError(
        f"This {type(cache).__name__} has room for {room} tokens, too few for the conversation's {history.shape[1]} "
        "and the new ones. Start with a larger cache, or pass the whole history and none."
    )


def _rows_in(cache: Any, request: Request, rows: int) -> int:
    """With nothing on record. The caller may have repeated the rows for beams already."""
    slots = read_pairs(cache) if is_object(cache) and is_plain(cache) else () if is_object(cache) else cache
    keys = first_keys(next(iter(slots), None))
    return len(keys) if keys is not None and keys.ndim == 4 and len(keys) == rows * request.copies else rows


def _rows_for(log: TokenLog, request: Request, rows: int) -> torch.Tensor | None:
    """The cache's row for each of the input's, unless they correspond as they are."""
    if log.rows == rows:
        return None
    if log.rows == 1:  # one prompt, shared by a batch
        return torch.zeros(rows, dtype=torch.long)
    if log.rows == rows * request.copies and (log.tokens.view(rows, -1, log.tokens.shape[1]).diff(dim=1) == 0).all():
        return torch.arange(rows) * request.copies
    if not log.rows:
        raise CompatError("An earlier generate left this cache in a state that cannot be continued. Use a new one.")
    raise CompatError(
        f"The cache has {log.rows} rows, and the input has {rows}. Pass a cache that was made for the same batch."
    )


def _under_mask(log: TokenLog, tokens: torch.Tensor, mask: torch.Tensor, cache: Any) -> torch.Tensor:
    """The mask's extra columns say how many tokens come before the input, and so whether the pending one does."""
    before, logged = mask.shape[1] - tokens.shape[1], log.tokens.to(tokens.device)
    stored = stored_length(cache)
    if before == stored < log.seen:  # it covers what eviction has left
        return torch.cat((logged[:, : log.seen], tokens), dim=1)
    if before > logged.shape[1] or mask.shape[1] <= log.seen:
        raise CompatError(
            f"The cache has seen {log.seen} tokens, and generate was given {tokens.shape[1]} with a mask for "
            f"{mask.shape[1]}. A mask that is longer than the input must cover the cache and the input, and no more."
        )
    is_padding = mask[:, :before].to(tokens.device) == 0
    return torch.cat((logged[:, :before].masked_fill(is_padding, PAD), tokens), dim=1)


def _left_padded(rows: list[torch.Tensor]) -> torch.Tensor:
    width = max(map(len, rows))
    return torch.stack([torch.nn.functional.pad(row, (width - len(row), 0), value=PAD) for row in rows])


class _Alignment:
    def __init__(
        self, request: Request, conventions: Conventions, cache: Any, log: TokenLog, history: torch.Tensor
    ) -> None:
        self.request, self.conventions, self.cache, self.log = request, conventions, cache, log
        self.history, self.seen, self.has_moved = history, log.seen, False
        self.stored = log.tokens[:, : log.seen].to(history.device)
        self.rows = list(zip(rows_of(self.stored), rows_of(history), strict=True))
        #: For each row, the tokens that need not be computed again. Logits are needed of the last one.
        self.shared = [min(leading(agree(old, new)), len(new) - 1) for old, new in self.rows]

    def result(self) -> Turn:
        columns = min(leading(agree(self.stored, self.history).all(0)), self.history.shape[1] - 1)
        if columns == self.seen:
            return self._turn(self.cache, columns)
        places = [(row != PAD).nonzero()[:, 0] for row in self.history.cpu()]
        reach = min(int(row[shared]) for row, shared in zip(places, self.shared, strict=True))
        is_stateless = not tracks_tokens(self.request.model, self.seen)
        if reach > columns and self._can_move():
            return self._turn(self._moved(reach), reach)
        is_extended = all(shared == len(old) for (old, _), shared in zip(self.rows, self.shared, strict=True))
        if is_extended and (isinstance(self.cache, BoundedCache) or not is_stateless or self._has_evicted()):
            return self._with_gaps()
        if is_stateless:
            # Where only the layout or the last token's logits are missing, computing all again is no surprise.
            is_same = all(agree(old, new).all() and len(new) >= len(old) for old, new in self.rows)
            may_restart = is_same or self.request.cache_input == "history" or getattr(self.cache, "is_whole", False)
            for length in (columns, 0) if may_restart else (columns,):
                if self._is_known_from(length):
                    try:
                        return self._turn(self._cut(length), length)
                    except CompatError:
                        continue
        again = "" if self.request.cache_input == "history" or not is_stateless else ', or cache_input="history",'
        raise CompatError(
            f"The input parts from the cached tokens at token {min(self.shared)}, and this cache cannot go back that "
            "far: it has evicted tokens since, or keeps a state that depends on them. Pass only the new turn, with "
            f'cache_input="new". Or pass a new cache{again} to compute the whole history again.'
        )

    def _turn(self, cache: Any, seen: int) -> Turn:
        if not self._is_known_from(seen):
            raise CompatError("Tokens that the cache does not hold are not on record. Pass the whole history.")
        return Turn(
            cache,
            TokenLog((self.history,), seen, self.log.cropped(seen).offset),
            is_as_given=True,
            is_untouched=seen == self.seen and not self.has_moved,
        )

    def _is_known_from(self, column: int) -> bool:
        embedded = 0 if self.request.embeddings is None else self.request.embeddings.shape[1]
        return not (self.history[:, column : self.history.shape[1] - embedded] == UNKNOWN).any()

    def _has_evicted(self) -> bool:
        return not is_reversible(self.cache, self.seen)

    def _cut(self, length: int) -> Any:
        if not length and not is_object(self.cache):
            return None
        return cut(self.cache, length, self.seen, knows_layout=read_log(self.cache) is not None)

    def _pairs(self) -> list[Any]:
        if is_object(self.cache):
            return read_pairs(self.cache) if is_plain(self.cache) else []
        return list(self.cache)

    def _can_move(self) -> bool:
        shape, pairs = (len(self.history), self.seen), self._pairs()
        is_usual = all(is_pair(pair) and pair[0].ndim == 4 and pair[0].shape[::2] == shape for pair in pairs)
        is_stock = self.conventions.positions_follow_mask and not self.conventions.has_users_attention
        counts_padding = self.log.offset is not None and bool(self.log.offset.any())
        return bool(pairs) and is_usual and is_stock and not counts_padding

    def _moved(self, width: int) -> Any:
        """Each row's tokens, shifted to the columns that the history has them in."""
        sources = torch.zeros(len(self.history), width, dtype=torch.long)
        for row, old, new in zip(sources, self.stored.cpu(), self.history[:, :width].cpu(), strict=True):
            row[new != PAD] = (old != PAD).nonzero()[: int((new != PAD).sum()), 0]
        index, self.has_moved = sources[:, None, :, None], True
        pairs: Any = [tuple(x.take_along_dim(index.to(x.device), dim=2) for x in pair) for pair in self._pairs()]
        if isinstance(self.cache, PairCache):
            self.cache.fill(pairs, 0)
        elif is_object(self.cache):
            write_pairs(self.cache, pairs, width)
        else:
            return tuple(pairs)
        return self.cache

    def _with_gaps(self) -> Turn:
        """The cache stays as it is, and padding goes between it and the new tokens."""
        rests = [new[shared:] for (_, new), shared in zip(self.rows, self.shared, strict=True)]
        self.history = torch.cat((self.stored, _left_padded(rests).to(self.stored.device)), dim=1)
        turn = self._turn(self.cache, self.seen)
        turn.is_as_given = False
        return turn
