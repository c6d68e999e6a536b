"""Users' own cache classes, written against an earlier base class."""

import inspect
import sys
from collections.abc import Callable, Iterator
from functools import lru_cache
from types import FrameType, FunctionType
from typing import Any
from weakref import WeakKeyDictionary

import torch

from kvcompat.dating.bytecode import (
    Instructions,
    bound_to_keys,
    constants,
    index_after,
    steps_of,
    uses_of,
    with_aliases,
)
from kvcompat.dating.callers import asking_frame, home, is_users_frame, passing_along
from kvcompat.dating.functions import names_in
from kvcompat.dating.origin import is_library, is_users_class, users_classes, users_function
from kvcompat.errors import CompatError
from kvcompat.host import capabilities
from kvcompat.host.cache import HAS_LAYERS, Cache, DynamicCache, read_pairs
from kvcompat.host.compiler import is_compiling
from kvcompat.legacy.attributes import revive
from kvcompat.patching import journal

_OLD_MEMBERS = {"key_cache", "value_cache", "seen_tokens", "_seen_tokens", "get_usable_length"}
_NEW_MEMBERS = {"layers", "layer_class_to_replicate", "layer_classes"}
_OVER_LAYERS = "reorder_cache", "crop", "batch_repeat_interleave", "batch_select_indices"

_verdicts: WeakKeyDictionary[type, bool] = WeakKeyDictionary()


def _functions(cls: type) -> list[FunctionType]:
    return [it for base in users_classes(cls) for member in vars(base).values() if (it := users_function(member))]


def _names(cls: type) -> set[str]:
    return set().union(*map(names_in, _functions(cls)))


def is_old(cls: type) -> bool:
    """Whether this cache class keeps its tensors as classes did before they had layers."""
    if cls not in _verdicts:
        own, names = users_classes(cls), _names(cls)
        is_direct = next((it for it in cls.__mro__ if it not in own and issubclass(it, Cache)), Cache) is Cache
        _verdicts[cls] = bool(own) and not names & _NEW_MEMBERS and (is_direct or bool(names & _OLD_MEMBERS))
    return _verdicts[cls]


@lru_cache(maxsize=16)
def takes_tables(cls: type) -> bool:
    """Whether it cuts up the whole rotary tables that `cache_kwargs` had at first, and knows no other form."""
    if "cache_position" in _names(cls):
        return False
    cuts = [cut for function in _functions(cls) for cut in _cuts_of_cosines(steps_of(function.__code__))]
    return bool(cuts) and all(cuts)


def _cuts_of_cosines(steps: Instructions) -> Iterator[bool]:
    """For each use of what it finds under "cos": whether that takes a run of rows, or else minds a batch axis."""
    reads = [index + 1 for index, step in enumerate(steps) if step[:2] == ("LOAD_CONST", "cos")]
    for place in (*reads, *uses_of(steps, with_aliases(steps, bound_to_keys(steps, {"cos"})))):
        if steps[place + 1][:2] in (("LOAD_ATTR", "dim"), ("LOAD_ATTR", "ndim")):
            yield False
        elif index := index_after(steps, place):
            yield constants(index)[:1] != [0] and index[-1].name != "BUILD_TUPLE"


def held(cache: Any, layer_idx: int = 0) -> int:
    """`get_seq_length`, which a subclass need not define for each layer."""
    return int(cache.get_seq_length(layer_idx) if layer_idx else cache.get_seq_length())


def _constructor(original: Callable[..., None]) -> Callable[..., None]:
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        if "layers" not in vars(self):  # the base's constructor did nothing, so many never call it
            vars(self).update(vars(DynamicCache()))
        original(self, *args, **kwargs)

    return __init__


def _bare_base(original: Callable[..., None]) -> Callable[..., None]:
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        if args or kwargs:
            original(self, *args, **kwargs)
        elif "layers" not in vars(self):
            vars(self).update(vars(DynamicCache()))

    return __init__


def _cache_kwargs(cache: Any, keys: torch.Tensor, layer_idx: int, attention: FrameType) -> dict[str, Any]:
    """What attention once passed. It still computes the angles, but keeps them to itself.

    They are read from its frame, since this serves every family, and most have no wrapper that could catch them.
    """
    known = attention.f_locals
    start, positions = held(cache, layer_idx), known.get("kwargs", {}).get("position_ids")
    if positions is not None:  # a cache that evicts holds fewer tokens than it has seen
        start = max(start, int(positions[..., -1].max()) + 1 - keys.shape[-2])
    angles: dict[str, Any] = {name: known[name] for name in ("sin", "cos") if name in known}
    return {**angles, "cache_position": torch.arange(start, start + keys.shape[-2], device=keys.device)}


def _update(original: Callable[..., Any]) -> Callable[..., Any]:
    parameters = inspect.signature(original).parameters
    reads_kwargs = bool(names_in(inspect.unwrap(original)) & {"sin", "cos", "cache_position"})

    def update(self: Any, *args: Any, **kwargs: Any) -> Any:
        if "kwargs" in kwargs and "kwargs" not in parameters:
            del kwargs["kwargs"]
        if len(args) == 3 and len(parameters) > 4 and "cache_kwargs" not in kwargs and not is_compiling():
            frame = sys._getframe(1)
            if not is_users_frame(frame) and frame.f_code.co_name == "forward":
                kwargs["cache_kwargs"] = _cache_kwargs(self, args[0], args[2], frame) if reads_kwargs else {}
        return original(self, *args, **kwargs)

    return update


def _mask_sizes(self: Any, queries: Any, layer_idx: int = 0) -> tuple[int, int]:
    return held(self, layer_idx) + (queries if isinstance(queries, int) else len(queries)), 0


def _takes_positions(original: Callable[..., Any]) -> Callable[..., Any]:
    def get_mask_sizes(self: Any, cache_position: Any, layer_idx: int = 0) -> Any:
        if isinstance(cache_position, int):
            cache_position = torch.arange(cache_position) + held(self, layer_idx)
        return original(self, cache_position, layer_idx)

    return get_mask_sizes


def _users_crop(original: Callable[..., None]) -> Callable[..., None]:
    def crop(self: Any, *args: Any, **kwargs: Any) -> None:
        if args != (0,) or not is_library(home(asking_frame())):  # by which the host means to drop nothing
            original(self, *args, **kwargs)

    return crop


def _over_layers(name: str, inherited: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not any(read_pairs(self)) and held(self):
            raise CompatError(
                f"{type(self).__name__} keeps its tensors neither in key_cache and value_cache nor in layers, so the "
                f"{name} that it inherits would not reach them. Define {name} on it."
            )
        return inherited(self, *args, **kwargs)

    return passing_along(name, method)


def _adapt(cls: type) -> None:
    if not is_users_class(cls):
        return

    def parameters(name: str) -> Any:
        return inspect.signature(vars(cls)[name]).parameters if users_function(vars(cls).get(name)) else {}

    takes = parameters("update")
    if capabilities.omits_cache_kwargs and takes and ("cache_kwargs" in takes or len(takes) == 4):
        journal.wrap(cls, "update", _update)
    if capabilities.mask_sizes_take_length and "cache_position" in parameters("get_mask_sizes"):
        journal.wrap(cls, "get_mask_sizes", _takes_positions)
    if capabilities.crops_relatively and parameters("crop").keys() & {"max_length", "maximum_length"}:
        journal.wrap(cls, "crop", _users_crop)
    if not is_old(cls):
        return
    if parameters("__init__"):
        journal.wrap(cls, "__init__", _constructor)
    inherited = {"get_mask_sizes": _mask_sizes, "get_query_offset": held}
    inherited |= {name: _over_layers(name, getattr(Cache, name)) for name in _OVER_LAYERS}
    for name, method in inherited.items():
        if getattr(cls, name, method) is getattr(Cache, name, None):
            journal.set(cls, name, method)
    if not issubclass(cls, DynamicCache) and cls.__len__ is Cache.__len__:  # type: ignore[attr-defined]
        journal.add(cls, "__bool__", lambda cache: True)


def _register_buffer(self: Any, name: str, tensor: torch.Tensor | None, persistent: bool = True) -> None:
    setattr(self, name, tensor)


def install() -> None:
    if capabilities.cache_is_module:
        revive(Cache, "register_buffer", _register_buffer)
    if not HAS_LAYERS:
        return
    journal.wrap(Cache, "__init__", _bare_base)
    journal.for_each_subclass(Cache, _adapt)
