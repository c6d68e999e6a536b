"""What the caches that keep to a budget have in common."""

import copy
import numbers
import sys
from collections.abc import Iterator
from dataclasses import replace
from types import FrameType
from typing import Any, NoReturn, Protocol
from weakref import WeakSet

import torch
from torch import nn

from kvcompat import history
from kvcompat.dating.callers import asking_frame, called_by_host, home, is_users_frame
from kvcompat.dating.origin import is_library
from kvcompat.dating.register import date_of_frame
from kvcompat.errors import CompatError
from kvcompat.eviction import saving
from kvcompat.eviction.architecture import Architecture, Layer, Placed, placed
from kvcompat.eviction.attention import Scoring
from kvcompat.eviction.storage import Group, Storage, select_rows
from kvcompat.eviction.tally import Counter, Feed, Tally
from kvcompat.eviction.views import LayerView, PerLayer, refuse_writing
from kvcompat.host.cache import Cache, Pair
from kvcompat.host.compiler import constant_when_compiled, keep_addresses

#: A compiled step needs all its slots. Beyond so many they are doubled, so that a short text pays for no huge budget.
_FIRST_SLOTS = 8193
#: Those of the models whose steps have been compiled.
_compiled: WeakSet[Architecture] = WeakSet()
_growing: WeakSet["BoundedCache"] = WeakSet()
_CPU = torch.device("cpu")


class Step(Protocol):
    def attend(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scoring: Scoring) -> torch.Tensor:
        """Store the next layer's token for each row, and attend from it."""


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


@constant_when_compiled
def take_all_slots(architecture: Architecture) -> bool:
    """It runs for real, before the tracer reads a cache. Given the cache, it would tie the graph to that one."""
    _compiled.add(architecture)
    for cache in [it for it in _growing if it.architecture is architecture]:
        cache.reserve(cache.budget + 1)
    return True


class BoundedCache(Cache):
    """A cache that holds at most `budget` tokens of each row, and is updated in place.

    On a bridged model it attends by itself: a subclass gives `_step` for one token, and `_read` for any number.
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
        self._counter = Counter(Tally(), _CPU)
        self._slots: list[Storage] = []
        self._layers: tuple[Layer, ...] = ()
        self._filled_as = self._settings
        self._layers_to_come = 0
        #: That of the model which has last run with it.
        self.architecture: Architecture | None = None
        #: They are formed once a model has said where each layer belongs.
        self._groups: list[Group] = []
        self._group_of: list[int] = []

    # What a subclass decides.

    @property
    def budget(self) -> int:
        raise NotImplementedError

    @property
    def _settings(self) -> dict[str, Any]:
        raise NotImplementedError

    def check_model(self, architecture: Architecture) -> None:
        """Refuse a model that this kind of cache cannot serve."""
        raise NotImplementedError

    def positions(self, feed: Feed) -> torch.Tensor:
        """Those of the new tokens."""
        raise NotImplementedError

    def last_position(self, feed: Feed) -> int:
        """The highest that `positions` can give."""
        raise NotImplementedError

    def _allocate(self, keys: torch.Tensor, values: torch.Tensor, layer: Layer, slots: int) -> Storage:
        raise NotImplementedError

    def _prepare(self, group: Group) -> None:
        """Give it what its steps need."""

    def _step(self, group: Group, feed: Feed) -> Step:
        raise NotImplementedError

    def _read(
        self, storage: Storage, layer: Placed, qkv: list[torch.Tensor], count: int, scoring: Scoring, out: torch.Tensor
    ) -> None:
        """Store tokens and attend from them, in rows that have no padding and equal counts."""
        raise NotImplementedError

    def _in_order(self, storage: Storage, layer: Placed, count: int, peak: int) -> Pair:
        """Copies of one row's keys and values, oldest first."""
        raise NotImplementedError

    def _can_go_back(self, count: int, peak: int) -> bool:
        """Whether a row that has had `peak` tokens can become just what it was at `count`."""
        raise NotImplementedError

    #: How many slots a layer has beyond the budget.
    _spare_slots = 0
    #: Whether tokens keep their positions, which the caller may then choose.
    takes_positions = False

    # Counts.

    @property
    def seen(self) -> int:
        """How many columns have been fed, padding included."""
        return self._counter.tally.seen

    @property
    def counts(self) -> list[int]:
        """How many tokens each row has been fed, without its padding."""
        return self._counter.tally.counts

    @property
    def is_whole(self) -> bool:
        """Whether nothing has been evicted yet."""
        return max(self._counter.tally.peaks, default=0) <= self.budget

    # One call of a model.

    @property
    def can_step(self) -> bool:
        return len(self._groups) > 0

    def check_next(self, batch: int, architecture: Architecture) -> None:
        """Raises if the cache cannot be continued with this many rows, by this model."""
        name, depth = type(self).__name__, len(architecture.layers)
        if self._layers_to_come > 0:
            raise CompatError(f"The last call with this {name} ended before all layers had run. Call its reset().")
        if self._slots and (batch, depth) != (rows := len(self._counter.counts), len(self._slots)):
            raise CompatError(
                f"This {name} holds {rows} rows in {len(self._slots)} layers, but was given {batch} rows by "
                f"a model of {depth}. Call its batch_repeat_interleave() for more rows, or reset() for a new text."
            )
        if architecture is not self.architecture:
            self.check_model(architecture)

    def feed(self, tokens: torch.Tensor, is_real: torch.Tensor | None, padding: list[list[int]] | None) -> Feed:
        """For new tokens of this shape, on this device. A compiled step does not know its `padding`."""
        batch, new = tokens.shape
        if self.can_step:
            before = self._counter.counts.to(tokens.device, copy=True)
        else:
            before = torch.tensor(self.counts or [0] * batch, device=tokens.device)[:, None]
        if padding is None:
            return Feed(new, before, is_real)
        counts = self.counts or [0] * batch
        return Feed(new, before, is_real, counts, padding, min(counts), max(counts))

    def begin(self, feed: Feed, architecture: Architecture, keys: torch.Tensor) -> None:
        """Count a call's tokens, once its first layer has keys to store. Up to here a failure changes nothing."""
        self._check_keys(keys, architecture)
        if architecture is not self.architecture:
            # The stored keys were turned at rates that may be rounded otherwise, and far along a text that matters.
            stored = zip(architecture.layers, self._layers or architecture.layers, strict=True)
            self._layers = tuple(replace(layer, rotation=old.rotation) for layer, old in stored)
            self.architecture, self._filled_as = architecture, self._settings
            if self.can_step:
                self._group()
        if not self.can_step or self._counter.counts.device != feed.before.device:
            tally = self._counter.tally if self._slots else Tally().after(0, [[]] * len(keys))
            self._counter = Counter(tally, feed.before.device)
        self._layers_to_come = len(architecture.layers)
        self._counter.advance(feed)
        if feed.counts:
            self.reserve(feed.most + feed.new)

    def _check_keys(self, keys: torch.Tensor, architecture: Architecture) -> None:
        if not self._slots:
            return
        held = self._slots[0].keys
        was = self._filled_as, (held.shape[1], held.shape[3]), held.dtype, held.device if self.can_step else keys.device
        now = self._settings, (keys.shape[1], keys.shape[3]), keys.dtype, keys.device
        if was != now:
            raise CompatError(
                f"This {type(self).__name__} was filled with other settings, heads, dtype or device: {was}, not {now}. "
                "Call its reset() first."
            )
        if architecture is not self.architecture and not all(map(self._is_alike, self._layers, architecture.layers)):
            raise CompatError(
                f"This {type(self).__name__} was filled by a model with other rotary positions. Call its reset() first."
            )

    def _is_alike(self, old: Layer, new: Layer) -> bool:
        if old.rotation is None or new.rotation is None:
            return self.takes_positions or old.rotation is new.rotation
        is_moved_alike = self.takes_positions or old.rotation.has_rates_of(new.rotation)
        return old.rotation.partners == new.rotation.partners and is_moved_alike

    def steps(self, feed: Feed) -> list[Step]:
        """One for each layer, if the call has one token for each row."""
        made = [self._step(group, feed) for group in self._groups] if feed.new == 1 else []
        return [made[place] for place in self._group_of] if made else []

    def read(self, index: int, qkv: list[torch.Tensor], feed: Feed, scoring: Scoring) -> torch.Tensor:
        """One layer's attention, for any call. Padding's share of the result is zero."""
        queries, keys, values = qkv
        storage, layer = self.storage_for(index, keys, values), placed(self._layers[index], keys.device)
        mixed = values.new_zeros(len(queries), feed.new, queries.shape[1], values.shape[3])
        for rows, columns, count in feed.parts():
            out = mixed[rows, columns]
            self._read(storage.rows(rows), layer, [x[rows, :, columns] for x in qkv], count, scoring, out)
            if isinstance(columns, list):
                mixed[rows, columns] = out
        return mixed

    def storage_for(self, index: int, keys: torch.Tensor, values: torch.Tensor) -> Storage:
        """It is made, or moved to the keys' device, if need be."""
        with torch.inference_mode(False):  # it may be written to outside that mode
            if index == len(self._slots):
                slots = self._slots[0].keys.shape[2] if index else self._room_for(max(self._counter.tally.peaks), 0)
                self._slots.append(self._allocate(keys, values, self._layers[index], slots))
            elif not self.can_step:
                self._slots[index] = self._slots[index].map(lambda tensor: tensor.to(keys.device))
        return self._slots[index]

    def rotation_of(self, index: int) -> Any:
        return self._layers[index].rotation

    def end(self, layers: int) -> None:
        """That many more have attended."""
        self._layers_to_come -= layers
        if not (self._layers_to_come or self.can_step):
            self._group()

    def needs_patch(self, reason: str) -> NoReturn:
        raise CompatError(
            f"{type(self).__name__} {reason}. Call kvcompat.patch(model) first. The model must hand the cache to a "
            "decoder of transformers', or to one of its own that attends through ALL_ATTENTION_FUNCTIONS."
        )

    # Memory.

    def _room_for(self, tokens: int, held: int) -> int:
        most = self.budget + self._spare_slots
        return (
            most
            if self.architecture is not None and self.architecture in _compiled
            else min(max(tokens, 2 * held, _FIRST_SLOTS), most)
        )

    @property
    def grows(self) -> bool:
        return self.budget + self._spare_slots > _FIRST_SLOTS

    def reserve(self, tokens: int) -> None:
        """Make room for a text of this length."""
        if self._slots and (held := self._slots[0].keys.shape[2]) < min(tokens, self.budget + self._spare_slots):
            self._change_slots(lambda storage: storage.resized(self._room_for(tokens, held)))

    @torch.inference_mode(False)
    def _change_slots(self, change: Any) -> None:
        could_step, self._groups = self.can_step, []
        for index, storage in enumerate(self._slots):  # one at a time, so that only a layer is ever held twice
            self._slots[index] = change(storage)
        if could_step:
            self._group()

    @torch.inference_mode(False)
    def _group(self) -> None:
        assert self.architecture is not None
        alike: dict[Any, list[Storage]] = {}
        kinds = [
            (layer, it.keys.device, it.keys.shape, it.values.shape, heads)
            for layer, it, heads in zip(self._layers, self._slots, self.architecture.query_heads, strict=True)
        ]
        for kind, storage in zip(kinds, self._slots, strict=True):
            alike.setdefault(kind, []).append(storage)
        self._groups = [Group(placed(*kind[:2]), storages) for kind, storages in alike.items()]
        self._group_of = list(map(list(alike).index, kinds))
        for group in self._groups:
            self._prepare(group)
        if self.grows:
            _growing.add(self)
        keep_addresses(self._counter, *self._slots, *self._groups)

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
        rows = torch.arange(len(tally.gaps), device=_CPU)[torch.as_tensor(indices, device=_CPU)].view(-1)
        if (chosen := rows.tolist()) != list(range(len(tally.gaps))):
            self._counter = Counter(tally.with_rows(chosen), self._counter.counts.device)
            self._change_slots(lambda storage: storage.map(lambda tensor: select_rows(tensor, rows)))

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self.counts), device=_CPU).repeat_interleave(repeats))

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
        self._counter, self._layers = Counter(saved.tally, _CPU), saved.layers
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
