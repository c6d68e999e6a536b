"""What the caches that keep to a budget have in common."""

import copy
import numbers
import sys
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any, NoReturn

import torch
from torch import nn

from kvcompat import history
from kvcompat.dating.callers import asking_frame, called_by_host, home, is_users_frame
from kvcompat.dating.origin import is_library
from kvcompat.dating.register import date_of_frame
from kvcompat.errors import CompatError
from kvcompat.eviction.attention import Scoring, cast
from kvcompat.eviction.feed import Feed
from kvcompat.eviction.rotation import Rotary
from kvcompat.eviction.storage import Storage, select_rows
from kvcompat.eviction.views import LayerView, PerLayer, refuse_writing
from kvcompat.host.cache import Cache, Pair


class SizeError(CompatError, ValueError):
    """A budget that makes no sense."""


def check_size(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise SizeError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def _means_nothing(frame: FrameType) -> bool:
    """From 5.14, `crop(0)` says that there is nothing to drop."""
    if is_users_frame(frame):
        return not date_of_frame(frame).may_be_before(history.RELATIVE_CROP)
    return is_library(home(frame))


class BoundedCache(Cache):
    """A cache that holds at most `budget` tokens of each row, and is updated in place.

    On a bridged model it attends by itself: a subclass gives `_step` for one token, and `_read` for many.
    """

    is_compileable = is_croppable = offloading = False
    evicts_by_itself = True

    def __init__(self) -> None:
        if isinstance(self, nn.Module):  # the base constructors of other releases set nothing that is used here
            nn.Module.__init__(self)
        self._clear()

    def reset(self) -> None:
        """Forget every token, and free the memory."""
        self._clear()

    def _clear(self) -> None:
        #: How many columns have been fed, padding included.
        self.seen = 0
        self._slots: list[Storage] = []
        #: For each row, the columns that were padding.
        self._gaps: list[tuple[int, ...]] = []
        #: For each row, the most tokens that it has had. That is more than it has now after a crop.
        self._peaks: list[int] = []
        self._layers_to_come = 0
        self._rotary: Rotary | None = None
        self._filled_as: tuple[Any, ...] | None = None

    # What a subclass decides.

    @property
    def budget(self) -> int:
        raise NotImplementedError

    @property
    def _settings(self) -> dict[str, Any]:
        raise NotImplementedError

    def check_model(self, kind: str | None, window: int | None) -> None:
        """Refuse a model by its kind of RoPE scaling (None without RoPE), or by its narrowest sliding window."""
        raise NotImplementedError

    def _allocate(self, keys: torch.Tensor, values: torch.Tensor) -> Storage:
        raise NotImplementedError

    def _step(self, storage: Storage, qkv: Sequence[torch.Tensor], feed: Feed, scoring: Scoring) -> torch.Tensor:
        """Store one token for each row, and attend from it."""
        raise NotImplementedError

    def _read(self, storage: Storage, qkv: Sequence[torch.Tensor], feed: Feed, scoring: Scoring) -> torch.Tensor:
        """The same for any number of tokens, where the rows have no padding and equal counts."""
        raise NotImplementedError

    def _in_order(self, storage: Storage, count: int, peak: int) -> Pair:
        """Copies of one row's keys and values, oldest first."""
        raise NotImplementedError

    def _can_go_back(self, count: int, peak: int) -> bool:
        """Whether a row that has had `peak` tokens can become just what it was at `count`."""
        raise NotImplementedError

    #: How many slots a layer has beyond the budget.
    _spare_slots = 0
    #: How many tokens a row must have before `_step` can be used.
    _steps_from = 0
    #: Whether the caller's `position_ids` count, or the cache decides.
    takes_positions = False

    def _is_step(self, feed: Feed) -> bool:
        return feed.new == 1 and feed.is_real is None and feed.fewest >= self._steps_from

    # The bridge's side.

    @property
    def counts(self) -> list[int]:
        """How many tokens each row has been fed, without its padding."""
        return [self.seen - len(gaps) for gaps in self._gaps]

    @property
    def is_whole(self) -> bool:
        """Whether nothing has been evicted yet."""
        return max(self._peaks, default=0) <= self.budget

    def check_next(self, batch: int, depth: int) -> None:
        """Raises if the cache cannot be continued with this many rows and layers."""
        name = type(self).__name__
        if self._layers_to_come > 0:
            raise CompatError(f"The last call with this {name} ended before all layers had run. Call its reset().")
        if self._slots and (batch, depth) != (len(self._gaps), len(self._slots)):
            raise CompatError(
                f"This {name} holds {len(self._gaps)} rows in {len(self._slots)} layers, but was given {batch} rows by "
                f"a model of {depth}. Call its batch_repeat_interleave() for more rows, or reset() for a new text."
            )

    def begin(self, feed: Feed, depth: int, keys: torch.Tensor) -> None:
        """Count a call's tokens, once its first layer has keys to store. Up to here a failure changes nothing."""
        now = self._settings, (keys.shape[1], keys.shape[3]), keys.dtype, keys.device
        if self._filled_as not in (None, now):
            raise CompatError(
                f"This {type(self).__name__} was filled with other settings, heads, dtype or device: "
                f"{self._filled_as}, not {now}. Call its reset() first."
            )
        gaps = self._gaps or [()] * len(feed.counts)
        if feed.is_real is not None:
            added = ((~row).nonzero()[:, 0] + self.seen for row in feed.is_real)
            gaps = [(*old, *new.tolist()) for old, new in zip(gaps, added, strict=True)]
        self._layers_to_come, self._filled_as, self._rotary = depth, now, feed.rotary
        self.seen, self._gaps = self.seen + feed.new, gaps
        self._peaks = list(map(max, self._peaks or feed.counts, self.counts))

    def _slots_for(self, index: int, keys: torch.Tensor, values: torch.Tensor) -> Storage:
        if index == len(self._slots):
            self._slots.append(self._allocate(keys, values))
        self._slots[index].reserve(max(self._peaks), self.budget + self._spare_slots)
        return self._slots[index]

    @torch.inference_mode()  # it may write to tensors that were made in that mode or out of it
    def attend(self, index: int, qkv: Sequence[torch.Tensor], feed: Feed, scoring: Scoring) -> torch.Tensor:
        """One layer's attention over unrotated [batch, heads, new, size]. Padding's share of the result is zero."""
        storage = self._slots_for(index, *qkv[1:])
        if self._is_step(feed):
            mixed = cast(self._step(storage, qkv, feed, scoring), qkv[0])
        else:
            mixed = torch.zeros_like(qkv[0])
            for rows, columns, part in feed.once("parts", mixed.device, lambda: feed.parts(self._steps_from)):
                method, real = self._step if self._is_step(part) else self._read, [x[rows, :, columns] for x in qkv]
                mixed[rows, :, columns] = cast(method(storage.rows(rows), real, part, scoring), mixed)
        self._layers_to_come -= 1
        return mixed

    def needs_patch(self, reason: str) -> NoReturn:
        raise CompatError(
            f"{type(self).__name__} {reason}. Call kvcompat.patch(model) first. The model must be built on "
            "transformers' own Llama, Mistral, Qwen2, Phi-3, GPT-NeoX or Falcon classes, or for H2OCache OPT or GPT-2."
        )

    # Going back, and changing rows.

    def crop(self, length: int) -> None:
        """Keep the first `length` columns, or drop the last `-length`. Raises if that cannot be done exactly."""
        if length == 0 and _means_nothing(asking_frame()):
            return
        length = max(self.seen + int(length), 0) if length < 0 else int(length)
        if length == 0:
            self.reset()
        if length >= self.seen:
            return
        gaps = [row[: bisect_left(row, length)] for row in self._gaps]
        for row, now, peak in zip(gaps, self.counts, self._peaks, strict=True):
            if length - len(row) != now and not self._can_go_back(length - len(row), peak):
                raise CompatError(
                    f"This {type(self).__name__} cannot go back from {self.seen} tokens to {length}: the later ones "
                    "have changed what it holds of the earlier ones. Call its reset(), and feed the shorter text."
                )
        self.seen, self._gaps = length, gaps
        self._peaks = [peak if peak > self.budget else now for peak, now in zip(self._peaks, self.counts, strict=True)]

    def batch_select_indices(self, indices: Any) -> None:
        if not self._slots:
            return
        rows = torch.arange(len(self._gaps))[torch.as_tensor(indices, device="cpu")].view(-1)
        chosen = rows.tolist()
        if chosen == list(range(len(self._gaps))):
            return
        for index, storage in enumerate(self._slots):  # one at a time, so that only a layer is ever held twice
            self._slots[index] = storage.map(lambda tensor: select_rows(tensor, rows))
        self._gaps, self._peaks = [self._gaps[row] for row in chosen], [self._peaks[row] for row in chosen]

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self._gaps)).repeat_interleave(repeats))

    def __deepcopy__(self, memo: dict[int, Any]) -> "BoundedCache":
        clone = memo[id(self)] = object.__new__(type(self))
        clone.__dict__.update(copy.deepcopy(vars(self), memo))
        return clone

    def __copy__(self) -> "BoundedCache":
        return copy.deepcopy(self)  # two that shared their slots would overwrite each other's tokens

    def __reduce__(self) -> NoReturn:
        raise CompatError(f"A {type(self).__name__} cannot be saved. Save its tokens, or use copy.deepcopy in memory.")

    # What other code reads from a Cache.

    @property
    def _stored(self) -> int:
        return min(max(self.counts, default=0), self.budget)

    def get_seq_length(self, layer_idx: int | None = 0, cache_position: Any = None) -> int:
        """How many tokens it holds. transformers, which takes positions from this, is told how many it has seen."""
        return self.seen if called_by_host() else self._stored

    def get_max_length(self, layer_idx: int | None = None) -> int | None:
        """Up to 4.42 `generate` cuts the mask to this length, and would cut a long prompt's too."""
        return None if not self.seen and called_by_host() else self.budget

    def get_max_cache_shape(self, layer_idx: int | None = None) -> int:
        return self.budget

    seen_tokens = _seen_tokens = property(lambda self: self.seen, refuse_writing)

    @torch.inference_mode(False)
    def _pair(self, index: int) -> Pair:
        """Shorter rows are filled with zeros on the left."""
        rows = enumerate(zip(self.counts, self._peaks, strict=True))
        pairs = [self._in_order(self._slots[index].rows(slice(row, row + 1)), *sizes) for row, sizes in rows]
        width = max(keys.shape[2] for keys, _ in pairs)
        keys, values = (
            torch.cat([nn.functional.pad(x, (0, 0, width - x.shape[2], 0)) for x in side])
            for side in zip(*pairs, strict=True)
        )
        return keys, values

    key_cache = property(lambda self: PerLayer(lambda index: self._pair(index)[0], len(self._slots)), refuse_writing)
    value_cache = property(lambda self: PerLayer(lambda index: self._pair(index)[1], len(self._slots)), refuse_writing)
    layers = property(lambda self: [LayerView(self, index) for index in range(len(self._slots))], refuse_writing)
    is_sliding = property(lambda self: [False] * len(self._slots))

    # A model that reads these is turning the cache into tuples or into a DynamicCache, and would never evict.

    def _refuse_conversion(self) -> NoReturn:
        self.needs_patch("would be replaced by a plain cache in this model")

    def __len__(self) -> int:
        if sys._getframe(1).f_code.co_name == "from_legacy_cache":
            self._refuse_conversion()
        return len(self._slots)

    def __getitem__(self, index: int) -> Pair:
        if called_by_host():
            self._refuse_conversion()
        return self._pair(index)

    def __iter__(self) -> Iterator[Pair]:
        if called_by_host():
            self._refuse_conversion()
        return map(self._pair, range(len(self._slots)))

    def to_legacy_cache(self) -> tuple[Pair, ...]:
        if called_by_host():
            self._refuse_conversion()
        return tuple(self)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value}' for name, value in self._settings.items())})"
