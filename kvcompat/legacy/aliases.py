"""`past_key_values` and `cache_params`, wherever the host says `cache`: in calls, in outputs and in mask builders.

The host has such aliases for a while, and warns of each use. Ours are the innermost of kvcompat's wrappers, since the
others tell old calls from current ones by the name.
"""

import inspect
import re
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any
from weakref import WeakSet

from transformers.utils import ModelOutput

from kvcompat.dating.functions import parameters_of
from kvcompat.dating.origin import is_users_class, users_function
from kvcompat.history import CACHE_ALIASES
from kvcompat.host import capabilities
from kvcompat.legacy.imports.install import for_each_module
from kvcompat.legacy.layers import wrap_method
from kvcompat.patching import journal

_MASKS = "transformers.masking_utils"
_METHODS = (
    "forward",
    "generate",
    "prepare_inputs_for_generation",
    "compute_3d_position_ids",
    "create_masks_for_generate",
)
_HOMES = re.compile(r"\.(modeling_|generation)")
_equipped: WeakSet[type] = WeakSet()


def install() -> None:
    if not capabilities.names_it_cache:
        return
    journal.on_undo(_equipped.clear)
    for name, builder in list(vars(sys.modules[_MASKS]).items()):
        if name.startswith("create_") and _takes_cache(builder):
            journal.wrap(sys.modules[_MASKS], name, _listing_alias)
    for name in CACHE_ALIASES:
        journal.set(ModelOutput, name, _Field())
    for name in ("__getitem__", "__setitem__", "__setattr__", "__contains__", "get"):
        journal.wrap(ModelOutput, name, _by_either_name)
    journal.for_each_subclass(ModelOutput, _equip_when_built)
    for_each_module(_equip_module)


def follow_builders() -> None:
    """Modeling modules that were imported before `install` hold the mask builders that it has replaced."""

    def visit(path: str) -> None:
        for name, value in list(vars(module := sys.modules[path]).items()) if _HOMES.search(path) else ():
            if name.startswith("create_") and (current := journal.successor(value)):
                journal.set(module, name, current)

    for_each_module(visit)


def keep_on_its_devices(model: Any) -> None:
    """accelerate moves a call's tuples to the first device, except under the names that the model lists."""
    if isinstance(names := vars(model).get("_skip_keys_device_placement"), set):
        names.update(("cache", *CACHE_ALIASES))  # in place, since its hooks hold this set


def _takes_cache(function: Any) -> bool:
    """As a parameter, or among any keywords."""
    inner = inspect.unwrap(function) if isinstance(function, FunctionType) else None
    if not isinstance(inner, FunctionType) or users_function(function):
        return False
    may_look = inner.__name__ != "forward" or "cache" in inner.__code__.co_consts
    return "cache" in parameters_of(inner) or (may_look and bool(inner.__code__.co_flags & inspect.CO_VARKEYWORDS))


def _equip_module(path: str) -> None:
    members = vars(sys.modules[path]).values() if _HOMES.search(path) else ()
    classes = [it for it in members if isinstance(it, type) and it.__module__ == path]
    for cls in (base for it in classes for base in reversed(it.__mro__)):
        if cls in _equipped or not cls.__module__.startswith("transformers."):
            continue
        _equipped.add(cls)
        for name in ("__init__",) if issubclass(cls, ModelOutput) else _METHODS:
            if _takes_cache(getattr(member := vars(cls).get(name), "__func__", member)):
                wrap_method(cls, name, _renaming)


def _renaming(original: Any) -> Callable[..., Any]:
    cells = dict(zip(original.__code__.co_freevars, original.__closure__ or (), strict=True))
    if "old_name" in cells and cells["old_name"].cell_contents in CACHE_ALIASES:
        original = original.__wrapped__  # the host's own renaming would find nothing to do, in every layer

    def with_aliases(*args: Any, **kwargs: Any) -> Any:
        for name in CACHE_ALIASES:
            if name in kwargs:
                given = kwargs.pop(name)
                if kwargs.get("cache") is None:
                    kwargs["cache"] = given
                elif given is not None and given is not kwargs["cache"]:
                    raise TypeError(f"{original.__qualname__} was given two caches, as `cache` and as `{name}`.")
        return original(*args, **kwargs)

    return with_aliases


def _listing_alias(original: Callable[..., Any]) -> Callable[..., Any]:
    """Code for several releases passes a mask builder only what its signature lists, and would leave the cache out."""
    builder, signature = _renaming(original), inspect.signature(original)
    alias = inspect.Parameter(CACHE_ALIASES[0], inspect.Parameter.KEYWORD_ONLY, default=None)
    listed = sorted(({alias.name: alias} | dict(signature.parameters)).values(), key=lambda it: it.kind)
    vars(builder)["__signature__"] = signature.replace(parameters=listed)
    return builder


class _Field:
    """Reads an output's `cache`. An output that has a field of this name holds that itself, and so hides this."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, output: Any, owner: type | None = None) -> Any:
        if output is None or not hasattr(output, "cache"):  # `dataclass` would take it for a field's default
            raise AttributeError(f"{getattr(owner, '__name__', None)!r} object has no attribute {self.name!r}")
        return output.cache


def _by_either_name(original: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: Any, key: Any, *args: Any, **kwargs: Any) -> Any:
        is_alias = isinstance(key, str) and key in CACHE_ALIASES and _has_new_name_only(type(self))
        return original(self, "cache" if is_alias else key, *args, **kwargs)

    return method


def _has_new_name_only(cls: type) -> bool:
    return not any(name in getattr(cls, "__dataclass_fields__", ()) for name in CACHE_ALIASES)


def _equip_when_built(cls: Any) -> None:
    """A subclass gets its constructor from `dataclass`, after the last hook that sees the class being made."""

    def __new__(built: Any, *args: Any, **kwargs: Any) -> Any:
        if any(name in kwargs for name in CACHE_ALIASES) and built not in _equipped and _has_new_name_only(built):
            _equipped.add(built)
            if "cache" in inspect.signature(built.__init__).parameters:
                journal.wrap(built, "__init__", _renaming)
        return ModelOutput.__new__(built)

    if is_users_class(cls) and "cache" in getattr(cls, "__dataclass_fields__", ()) and "__new__" not in vars(cls):
        journal.set(cls, "__new__", staticmethod(__new__))
