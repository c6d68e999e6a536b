"""What users and transformers can do with either cache that keeps to a budget."""

import copy
import numbers
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any, NoReturn

import torch
from torch import nn

from kvcompat import history
from kvcompat.dating.callers import asking_frame, called_by_host, home, is_users_frame
from kvcompat.dating.origin import is_library
from kvcompat.dating.register import date_of_frame
from kvcompat.errors import CompatError
from kvcompat.eviction import saving
from kvcompat.eviction.architecture import Placed, placed
from kvcompat.eviction.storage import Storage, select_rows
from kvcompat.eviction.store import CPU, Store
from kvcompat.eviction.tally import Counter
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


class BoundedCache(Store, Cache):
    """A cache that holds at most `budget` tokens of each row, and is updated in place."""

    is_compileable = is_croppable = offloading = False
    evicts_by_itself = True

    def __init__(self) -> None:
        if isinstance(self, nn.Module):  # the base constructors of other releases set nothing that is used here
            nn.Module.__init__(self)
        self._clear()

    def reset(self) -> None:
        """Forget every token, and free the memory."""
        self._clear()

    def _in_order(self, storage: Storage, layer: Placed, count: int, peak: int) -> Pair:
        """Copies of one row's keys and values, oldest first."""
        raise NotImplementedError

    def _can_go_back(self, count: int, peak: int) -> bool:
        """Whether a row that has had `peak` tokens can become just what it was at `count`."""
        raise NotImplementedError

    def needs_patch(self, reason: str) -> NoReturn:
        raise CompatError(
            f"{type(self).__name__} {reason}. Call kvcompat.patch(model) first. The model must hand the cache to a "
            "decoder of transformers', or to one of its own that attends through ALL_ATTENTION_FUNCTIONS."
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
        tally = self._counter.tally
        cropped = tally.cropped(length, self.budget)
        rows = zip(cropped.counts, tally.counts, tally.peaks, strict=True)
        if length < tally.exact_from or not all(
            then == now or self._can_go_back(then, peak) for then, now, peak in rows
        ):
            raise CompatError(
                f"This {type(self).__name__} cannot go back from {self.seen} tokens to {length}: the later ones "
                "have changed what it holds of the earlier ones. Call its reset(), and feed the shorter text."
            )
        self._counter = Counter(cropped, self._counter.counts.device)

    def batch_select_indices(self, indices: Any) -> None:
        if not self._slots:
            return
        tally = self._counter.tally
        rows = torch.arange(len(tally.gaps), device=CPU)[torch.as_tensor(indices, device=CPU)].view(-1)
        if (chosen := rows.tolist()) != list(range(len(tally.gaps))):
            self._counter = Counter(tally.with_rows(chosen), self._counter.counts.device)
            self._change_slots(lambda storage: storage.map(lambda tensor: select_rows(tensor, rows)))

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self.counts), device=CPU).repeat_interleave(repeats))

    # Copies.

    @torch.inference_mode(False)
    def __deepcopy__(self, memo: dict[int, Any]) -> "BoundedCache":
        clone = memo[id(self)] = object.__new__(type(self))
        clone.__dict__.update(copy.deepcopy(vars(self) | {"_groups": []}, memo))
        if self.can_step:
            clone._group()
        return clone

    def __copy__(self) -> "BoundedCache":
        return copy.deepcopy(self)  # two that shared their slots would overwrite each other's tokens

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        if self._layers_to_come > 0:
            raise CompatError(f"The last call with this {type(self).__name__} ended before all layers had run.")
        record = saving.record(self._filled_as, self._counter.tally, self._layers, self._slots)
        blank = object.__new__(type(self))
        blank.__dict__.update(self._settings)
        BoundedCache.__init__(blank)
        added = {name: value for name, value in vars(self).items() if name not in (*vars(blank), "config")}
        return saving.restore, (type(self), record, added)

    @torch.inference_mode(False)
    def load(self, saved: saving.Saved) -> None:
        self.__dict__.update(saved.settings)
        BoundedCache.__init__(self)
        self._counter, self._layers = Counter(saved.tally, CPU), saved.layers
        for layer, tensors in zip(saved.layers, saved.tensors, strict=True):
            slots = self._room_for(max(saved.tally.peaks), 0)
            self._slots.append(storage := self._allocate(tensors["keys"], tensors["values"], layer, slots))
            for name, tensor in tensors.items():
                vars(storage)[name][:, :, : tensor.shape[2]] = tensor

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
        storage, rows = self._slots[index], enumerate(zip(self.counts, self._counter.tally.peaks, strict=True))
        layer = placed(self._layers[index], storage.keys.device)
        pairs = [self._in_order(storage.rows(slice(row, row + 1)), layer, *sizes) for row, sizes in rows]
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
