"""The tokens of a bounded cache, and what one call of a model does to them."""

from dataclasses import replace
from typing import Any, Protocol
from weakref import WeakSet

import torch

from kvcompat.errors import CompatError
from kvcompat.eviction.architecture import Architecture, Layer, Placed, placed
from kvcompat.eviction.attention import Scoring
from kvcompat.eviction.storage import Group, Storage
from kvcompat.eviction.tally import Counter, Feed, Tally
from kvcompat.host.compiler import constant_when_compiled, keep_addresses

#: A compiled step needs all its slots. Beyond so many they are doubled, so that a short text pays for no huge budget.
_FIRST_SLOTS = 8193
#: Those of the models whose steps have been compiled.
_compiled: WeakSet[Architecture] = WeakSet()
_growing: WeakSet["Store"] = WeakSet()
CPU = torch.device("cpu")


class Step(Protocol):
    def attend(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scoring: Scoring) -> torch.Tensor:
        """Store the next layer's token for each row, and attend from it."""


@constant_when_compiled
def take_all_slots(architecture: Architecture) -> bool:
    """It runs for real, before the tracer reads a cache. Given the cache, it would tie the graph to that one."""
    _compiled.add(architecture)
    for cache in [it for it in _growing if it.architecture is architecture]:
        cache.reserve(cache.budget + 1)
    return True


class Store:
    """A subclass gives `_step` for one token, and `_read` for any number."""

    def _clear(self) -> None:
        self._counter = Counter(Tally(), CPU)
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
