"""The cache that a bridged model returns."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch

from kvcompat.dating.callers import asking_frame, home
from kvcompat.errors import CompatError
from kvcompat.host.cache import (
    HAS_CACHE_CLASSES,
    HAS_LAYERS,
    STORAGE,
    DynamicCache,
    Pair,
    allow_loading,
    check_whole,
    has_slid,
    read_pairs,
    recast,
    write_pairs,
)

#: One layer's share of a cache: usually (keys, values), but whatever its attention returned.
Slot = Any

# Set on the first layer's keys, so that the count survives in plain tuples and in caches that the caller built.
_EVICTED = "_kvcompat_evicted"
#: Where `token_log` keeps its record.
TOKEN_LOG = "_kvcompat_memory"
#: The `written_for` that `patch` was given for the model that a cache has been through.
WRITTEN_FOR = "_kvcompat_written_for"
_CONTENTS = {"_held", "evicted", "is_hosts", *STORAGE}
_OWN_NAMES = {*vars(DynamicCache()), *_CONTENTS, "ownership", "line", "turn", TOKEN_LOG, WRITTEN_FOR}


class Ownership(Enum):
    """What a model does to a cache that it is given."""

    VALUE = auto()  # leaves it alone, and returns a new one
    IN_PLACE = auto()


@dataclass
class Line:
    """Caches that were made from one another, and that are one object if they are meant to be updated in place."""

    turn: int
    #: What the last of them holds. It is another object, which is not in the line.
    latest: "PairCache"


def first_keys(slot: Slot) -> Any:
    """What old releases measured a slot by, or None if it has nothing with a shape there."""
    try:
        keys = slot[0]
    except (TypeError, IndexError, KeyError):
        return None
    return keys if len(getattr(keys, "shape", ())) > 1 else None


def length_of(slot: Slot) -> int:
    keys = first_keys(slot)
    return 0 if keys is None else keys.shape[-2]


def is_pair(slot: Slot) -> bool:
    is_sequence = isinstance(slot, tuple | list) or (isinstance(slot, torch.Tensor) and slot.dim() > 0)
    return is_sequence and len(slot) == 2 and isinstance(slot[0], torch.Tensor) and isinstance(slot[1], torch.Tensor)


def _for_host(slot: Slot) -> Pair:
    """The tensors that transformers' own methods see. For a slot of another kind, only their length is real."""
    if type(slot) is tuple and len(slot) == 2 and type(slot[0]) is type(slot[1]) is torch.Tensor and slot[0].ndim > 1:
        return slot
    keys = first_keys(slot)
    if isinstance(keys, torch.Tensor) and len(slot) > 1 and isinstance(slot[1], torch.Tensor):
        return keys, slot[1]
    stand_in = torch.zeros(()).expand(1, 1, length_of(slot), 1)
    return stand_in, stand_in


class PairCache(DynamicCache):
    """A `DynamicCache` that also indexes, slices and unpacks like the tuple of pairs that models once returned."""

    ownership: Ownership | None = None
    line: Line | None = None
    turn = evicted = 0
    #: Whether it holds just what stock attention put into one of the host's caches, sliding layers included.
    is_hosts = False
    _held: Sequence[tuple[Slot, Pair]] = ()

    def __init__(self, slots: Iterable[Slot] = (), evicted: int | None = None) -> None:
        super().__init__()
        self.fill(list(slots), evicted)

    @classmethod
    def adopt(cls, cache: Any) -> "PairCache":
        """In the place of one of the host's caches that only grows, which must then be dropped."""
        adopted = recast(cache, cls, shares_layers=True)
        adopted.is_hosts = True
        return adopted

    @classmethod
    def of_tuples(cls, slots: Iterable[Slot]) -> "PairCache":
        cache = cls(slots)
        cache.ownership = Ownership.VALUE
        return cache

    def for_host(self) -> Any:
        """A fork of the host's own class."""
        return self._recast(DynamicCache, "_held", "evicted", "is_hosts")

    def _recast(self, cls: Any, *dropped: str, shares_layers: bool = False) -> Any:
        twin = recast(self, cls, shares_layers)
        for name in ("ownership", "line", "turn", TOKEN_LOG, *dropped):
            twin.__dict__.pop(name, None)
        return twin

    def fill(self, slots: Sequence[Slot], evicted: int | None = None) -> None:
        """Hold these slots, uncopied. `evicted` counts the tokens that the first layer has seen and dropped."""
        pairs = [_for_host(slot) for slot in slots]
        self._held, self.is_hosts = list(zip(slots, pairs, strict=True)), False
        keys = pairs[0][0] if pairs else None
        self.evicted = getattr(keys, _EVICTED, 0) if evicted is None else evicted
        if self.evicted or hasattr(keys, _EVICTED):
            setattr(keys, _EVICTED, self.evicted)
        write_pairs(self, pairs, self.evicted + (pairs[0][0].shape[-2] if pairs else 0))

    def fork(self, shares_layers: bool = False) -> "PairCache":
        return self._recast(PairCache, shares_layers=shares_layers)

    @property
    def attached(self) -> dict[str, Any]:
        """What other code has set on it."""
        return {name: value for name, value in vars(self).items() if name not in _OWN_NAMES}

    def working_copy(self) -> "PairCache":
        """One that a model updates in place, and that nobody else holds."""
        cache = self.fork()
        cache.ownership = Ownership.IN_PLACE
        return cache

    def take_over(self, other: "PairCache") -> None:
        """Hold what `other` holds. They then share their storage, so `other` must be dropped."""
        self.__dict__.update(
            {name: it for name, it in vars(other).items() if name in _CONTENTS or name not in _OWN_NAMES}
        )
        self._held, self.evicted, self.is_hosts = other._held, other.evicted, other.is_hosts

    @property
    def slots(self) -> list[Slot]:
        """What `fill` was given, except for layers that transformers' own methods have changed since."""
        slots: list[Slot] = read_pairs(self)
        for index, (now, (slot, then)) in enumerate(zip(slots, self._held, strict=False)):
            if now is not None and now[0] is then[0] and now[1] is then[1]:
                slots[index] = slot
        while self.is_hosts and slots and slots[-1] is None:  # the config may list more layers than the model runs
            slots.pop()
        return slots if any(slot is not None for slot in slots) else []

    @property
    def first_slot(self) -> Slot:
        """Or None. It saves reading every layer."""
        return next(iter(read_pairs(self, 1) if self.is_hosts else self.slots), None)

    @property
    def seen(self) -> int:
        return self.evicted + super().get_seq_length()

    @property
    def is_whole(self) -> bool:
        """Whether every layer is a plain pair that holds every token seen."""
        seen = self.seen
        return all(is_pair(slot) and length_of(slot) == seen for slot in self.slots)

    @property
    def is_stale(self) -> bool:
        """Whether it has been through a model since it was returned, with no way to tell what that should do to it."""
        return self.line is not None and self.line.turn != self.turn

    def catch_up(self) -> None:
        """Become what updating in place would have made of it."""
        if self.line is not None and self.is_stale:
            line, self.line, self.ownership = self.line, None, Ownership.IN_PLACE
            self.take_over(line.latest)

    def exported(self) -> Any:
        """Releases without cache classes keep getting their tuples."""
        return self if HAS_CACHE_CLASSES else tuple(self.slots)

    # The tuple's side.

    def __len__(self) -> int:
        return len(self.slots)

    def __iter__(self) -> Iterator[Slot]:
        """The user's code gets the form of its date, unless this cache stands for tuples."""
        if self.is_hosts and self.ownership is not Ownership.VALUE and not home(asking_frame()).startswith("kvcompat."):
            return super().__iter__()
        return iter(self.slots)

    def __getitem__(self, index: int | slice) -> Any:
        check_whole(self)
        return tuple(self.slots)[index]

    def __add__(self, other: Sequence[Slot]) -> tuple[Slot, ...]:
        return (*self[:], *other)

    def __radd__(self, other: Sequence[Slot]) -> tuple[Slot, ...]:
        return (*other, *self[:])

    def to_legacy_cache(self) -> tuple[Slot, ...]:
        return self[:]

    # The Cache's side. Code that got tuples cannot be calling these, so they also settle a doubt about its ownership.

    def get_seq_length(self, *args: Any, **kwargs: Any) -> int:
        self.catch_up()
        return super().get_seq_length(*args, **kwargs)

    def crop(self, *args: int, **kwargs: int) -> None:
        self.catch_up()
        if self.is_hosts:
            super().crop(*args, **kwargs)
            return
        cropped = PairCache(self.slots)
        DynamicCache.crop(cropped, *args, **kwargs)
        if list(map(length_of, cropped)) == list(map(length_of, self)):
            return
        if not self.is_whole:
            raise CompatError(
                "This cache cannot be cropped: its attention evicts tokens or stores more than keys and values, so its "
                "last entries need not be the last tokens. Run the shorter sequence again, without a cache."
            )
        self.fill(cropped.slots, 0)

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self.map_rows(lambda rows: rows.index_select(0, beam_idx.to(rows.device)))

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.map_rows(lambda rows: rows.repeat_interleave(repeats, dim=0))

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        self.map_rows(lambda rows: rows[indices])

    def map_rows(self, change: Callable[[torch.Tensor], torch.Tensor]) -> None:
        def visit(item: Any) -> Any:
            if isinstance(item, torch.Tensor):
                return change(item) if item.dim() else item
            if isinstance(item, tuple | list):
                return tuple(map(visit, item))
            if item is None or isinstance(item, int | float):
                return item
            raise CompatError(
                f"The rows of a cache that holds a {type(item).__name__} cannot be reordered or repeated. "
                "Generate with num_beams=1, or store tensors."
            )

        self.catch_up()
        if self.is_hosts and HAS_LAYERS:
            for layer in self.layers[: len(self)]:
                layer.keys, layer.values = change(layer.keys), change(layer.values)
            return
        self.fill([visit(tuple(slot) if is_pair(slot) else slot) for slot in self.slots], self.evicted)

    def __deepcopy__(self, memo: dict[int, Any]) -> "PairCache":
        clone = memo[id(self)] = PairCache.__new__(PairCache)
        clone.__dict__.update(copy.deepcopy(vars(self), memo))
        return clone

    def __reduce__(self) -> Any:
        if any(map(has_slid, vars(self).get("layers", ()))):  # pairs cannot say how many tokens have left
            return DynamicCache, (), vars(self.for_host())
        return restore, (self.slots, self.evicted)


def restore(slots: list[Slot], evicted: int) -> Any:
    """Saved caches name this function, so its path and its arguments are a stored format."""
    return PairCache(slots, evicted).exported()


allow_loading(restore)
