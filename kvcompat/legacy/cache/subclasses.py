"""Users' own cache classes, written against an earlier base class."""

import inspect
import re
import sys
from collections.abc import Callable
from functools import lru_cache
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

import torch

from kvcompat import history
from kvcompat.errors import CompatError
from kvcompat.host.cache import HAS_LAYERS, Cache, DynamicCache, read_pairs
from kvcompat.host.compiler import is_compiling
from kvcompat.host.version import has
from kvcompat.introspection.callers import asking_frame, is_outside, passing_along
from kvcompat.introspection.functions import names_in
from kvcompat.introspection.origin import is_own, own_classes, users_function
from kvcompat.journal import journal
from kvcompat.legacy.cache.cropping import zero_empties

_OLD_MEMBERS = {"key_cache", "value_cache", "seen_tokens", "_seen_tokens", "get_usable_length"}
_NEW_MEMBERS = {"layers", "layer_class_to_replicate", "layer_classes"}
_CUTS_TABLE = re.compile(r"""cos(["'][])])?\[\s*(:\s*[\w.-]|[\w-])""")
_KNOWS_ROWS = re.compile(r"cache_position|cos\.(dim\(|ndim)|cos\[0")
_OVER_LAYERS = "reorder_cache", "crop", "batch_repeat_interleave", "batch_select_indices"

_verdicts: WeakKeyDictionary[type, bool] = WeakKeyDictionary()


def _names(cls: type) -> set[str]:
    functions = (users_function(member) for base in own_classes(cls) for member in vars(base).values())
    return set().union(*map(names_in, filter(None, functions)))


def is_old(cls: type) -> bool:
    """Whether this cache class keeps its tensors as classes did before they had layers."""
    if cls not in _verdicts:
        own, names = own_classes(cls), _names(cls)
        is_direct = next(base for base in cls.__mro__ if base not in own and issubclass(base, Cache)) is Cache
        _verdicts[cls] = bool(own) and not names & _NEW_MEMBERS and (is_direct or bool(names & _OLD_MEMBERS))
    return _verdicts[cls]


@lru_cache(maxsize=16)
def takes_tables(cls: type) -> bool:
    """Whether it cuts up the whole rotary tables that `cache_kwargs` had at first, and knows no other form."""
    try:
        source = "".join(map(inspect.getsource, own_classes(cls)))
    except (OSError, TypeError):  # it came from exec or a prompt
        return False
    return "cos" in _names(cls) and bool(_CUTS_TABLE.search(source)) and not _KNOWS_ROWS.search(source)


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
    """What attention once passed. It still computes the angles, but keeps them to itself."""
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
            if not is_outside(frame) and frame.f_code.co_name == "forward":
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


def _own_crop(original: Callable[..., None]) -> Callable[..., None]:
    def crop(self: Any, *args: Any, **kwargs: Any) -> None:
        if args != (0,) or zero_empties(asking_frame()):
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
    if not is_own(cls):
        return

    def parameters(name: str) -> Any:
        return inspect.signature(vars(cls)[name]).parameters if users_function(vars(cls).get(name)) else {}

    takes = parameters("update")
    if has(history.NO_CACHE_KWARGS) and takes and ("cache_kwargs" in takes or len(takes) == 4):
        journal.wrap(cls, "update", _update)
    if has(history.MASK_SIZES_TAKE_LENGTH) and "cache_position" in parameters("get_mask_sizes"):
        journal.wrap(cls, "get_mask_sizes", _takes_positions)
    if has(history.RELATIVE_CROP) and parameters("crop").keys() & {"max_length", "maximum_length"}:
        journal.wrap(cls, "crop", _own_crop)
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


def restore() -> None:
    if has(history.CACHE_IS_MODULE):
        journal.add(Cache, "register_buffer", _register_buffer)
    if not HAS_LAYERS:
        return
    journal.wrap(Cache, "__init__", _bare_base)
    journal.for_each_subclass(Cache, _adapt)
