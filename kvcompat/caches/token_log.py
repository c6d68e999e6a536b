"""The tokens that a cache was made from."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from kvcompat.caches.forms import reported_length
from kvcompat.caches.pairs import TOKEN_LOG, PairCache
from kvcompat.dating.callers import passing_along
from kvcompat.host.cache import DynamicCache, acts_as_cache, read_pairs
from kvcompat.patching import journal

#: What stands for padding, and for a token that came as an embedding or was never shown. Models mark images with
#: negative ids, so `encode` moves those down, past these two.
PAD, UNKNOWN = -1, -2

_MOST_PIECES = 16


@dataclass(frozen=True)
class TokenLog:
    #: [rows, columns] when joined. They are kept apart so that a step need not copy the whole history.
    pieces: tuple[torch.Tensor, ...]
    #: The columns that went through the model. Those after them, such as the last generated token, are pending.
    seen: int
    #: For each row, how far its positions are ahead of its count of tokens, since a bare `forward` counts padding.
    offset: torch.Tensor | None = None

    @classmethod
    def blank(cls, rows: int, seen: int, device: torch.device) -> "TokenLog":
        return cls((torch.full((rows, seen), UNKNOWN, device=device),), seen)

    @property
    def tokens(self) -> torch.Tensor:
        return torch.cat(self.pieces, dim=1)

    @property
    def rows(self) -> int:
        return len(self.pieces[0])

    def cropped(self, length: int) -> "TokenLog":
        tokens = self.tokens[:, :length]
        offset = None if self.offset is None else self.offset * (tokens != PAD).any(dim=1).to(self.offset)
        return TokenLog((tokens,), length, offset)

    def extended(self, tokens: torch.Tensor) -> "TokenLog":
        """After a step that was fed these, in place of whatever was pending."""
        is_tidy = len(self.pieces) < _MOST_PIECES and sum([piece.shape[1] for piece in self.pieces]) == self.seen
        pieces = self.pieces if is_tidy else self.cropped(self.seen).pieces
        return TokenLog((*pieces, tokens.to(pieces[0].device)), self.seen + tokens.shape[1], self.offset)

    def with_rows(self, rows: Any) -> "TokenLog":
        rows = torch.as_tensor(rows, device=self.pieces[0].device)
        return TokenLog((self.tokens[rows],), self.seen, None if self.offset is None else self.offset[rows])

    def repeated(self, times: int) -> "TokenLog":
        return self.with_rows(torch.arange(self.rows, device="cpu").repeat_interleave(times))


def encode(ids: torch.Tensor | None, embeddings: torch.Tensor | None, mask: Any) -> torch.Tensor:
    """An input as a token log holds it. The mask may cover earlier tokens too."""
    if ids is None:
        assert embeddings is not None
        tokens = torch.full(embeddings.shape[:2], UNKNOWN, device=embeddings.device)
    else:
        tokens = ids.long().add(ids < 0, alpha=UNKNOWN)
    if getattr(mask, "ndim", 0) != 2 or mask.shape[1] < tokens.shape[1]:
        return tokens
    return tokens.masked_fill_(mask[:, mask.shape[1] - tokens.shape[1] :].to(tokens.device) == 0, PAD)


def decode(tokens: torch.Tensor, filler: int) -> torch.Tensor:
    """Ids again, with `filler` for padding and for unknown tokens."""
    return tokens.where(tokens >= 0, (tokens - UNKNOWN).masked_fill(tokens >= UNKNOWN, filler))


def tokens_seen(cache: Any) -> int:
    log = read_log(cache)
    return log.seen if log else reported_length(cache)


def _layers(cache: Any) -> Any:
    """For the caches whose tensors are replaced, never written into. Of a PairCache, the first is enough."""
    if isinstance(cache, tuple | list | PairCache):
        return [cache.first_slot] if isinstance(cache, PairCache) else cache
    return read_pairs(cache) if type(cache) is DynamicCache and _has_plain_layers(cache) else ()


def _has_plain_layers(cache: Any) -> bool:
    return all(hasattr(layer, "keys") for layer in vars(cache).get("layers", ()))


def _first_tensor(item: Any) -> torch.Tensor | None:
    while isinstance(item, tuple | list) and item:
        item = item[0]
    return item if isinstance(item, torch.Tensor) else None


def _last_entry(layers: Any) -> torch.Tensor | None:
    """The last layer's newest value, which depends on all that came before it."""
    return layers[-1][1][..., -1:, :].detach().clone() if layers and layers[-1] else None


def write_log(cache: Any, log: TokenLog | None) -> None:
    """It is kept on the first key tensor too, so that it follows the cache into plain tuples and back.

    The log is saved with the cache, so its keys are a stored format, and it holds only tensors and numbers.
    """
    layers = _layers(cache)
    stored = log and {**vars(log), "length": reported_length(cache)}
    if (anchor := _first_tensor(layers)) is not None:
        vars(anchor)[TOKEN_LOG] = stored
    if acts_as_cache(cache):
        _follow(type(cache))
        last = _last_entry(layers) if type(cache) is DynamicCache else None
        vars(cache)[TOKEN_LOG] = stored and {**stored, "last": last}


def read_log(cache: Any) -> TokenLog | None:
    layers = _layers(cache)
    stored = anchored = getattr(_first_tensor(layers), TOKEN_LOG, None)
    if stored is None and not isinstance(cache, PairCache):
        stored = getattr(cache, TOKEN_LOG, None)
    if stored is None:
        return None
    log = TokenLog(stored["pieces"], stored["seen"], stored["offset"])
    if stored is anchored:
        return log
    length = reported_length(cache)
    last, now = stored.get("last"), _last_entry(layers) if length else None
    if last is None or now is None:
        return log if length == stored["length"] else None
    # The caller has replaced the tensors. If the newest entry is still there, what is gone was evicted.
    if last.shape == now.shape and torch.equal(last.to(now), now):
        return log
    if log.rows == len(now) == 1 and length <= stored["length"] == log.seen:
        return log if length == log.seen else log.cropped(length)
    return None


def _after_crop(log: TokenLog, dropped: int, length: Any = None) -> TokenLog:
    return log.cropped(max(log.seen - dropped, 0)) if dropped or length == log.seen else log


_CHANGES: dict[str, Callable[..., TokenLog]] = {
    "crop": _after_crop,
    "reorder_cache": lambda log, _, beam_idx: log.with_rows(beam_idx),
    "batch_select_indices": lambda log, _, indices: log.with_rows(indices),
    "batch_repeat_interleave": lambda log, _, repeats: log.repeated(repeats),
}
_followed: set[type] = set()


def _follow(cls: type) -> None:
    """Make a class's own methods change its token log as they change its tensors."""
    if cls in _followed:
        return
    _followed.add(cls)
    journal.on_undo(partial(_followed.discard, cls))
    for name, change in _CHANGES.items():
        if hasattr(cls, name):
            journal.wrap(cls, name, partial(_following, change))


def _following(change: Callable[..., TokenLog], original: Callable[..., Any]) -> Callable[..., Any]:
    def method(cache: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(cache, PairCache):
            cache.catch_up()
        log = read_log(cache)
        if log is None:
            return original(cache, *args, **kwargs)
        before = reported_length(cache)
        result = original(cache, *args, **kwargs)
        write_log(cache, change(log, before - reported_length(cache), *args, *kwargs.values()))
        return result

    return passing_along(original.__name__, method)
