"""What a cache has seen, can use and can hold."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from kvcompat import history
from kvcompat.dating.callers import asking_frame, passing_along
from kvcompat.dating.dates import CURRENT
from kvcompat.dating.origin import users_method
from kvcompat.history.releases import Release
from kvcompat.host import capabilities
from kvcompat.host.cache import HAS_LAYERS, Cache, DynamicCache, halves, seen_tokens, set_seen_tokens
from kvcompat.host.compiler import is_compiling
from kvcompat.legacy.attributes import revive
from kvcompat.legacy.calls import date_asking
from kvcompat.patching import journal

_LIMITS = "get_max_cache_shape", "get_max_length"


def _capacity(cache: Any) -> int | None:
    """The limit that its storage sets. A growing cache had none, whatever the model's window."""
    layers = () if isinstance(cache, DynamicCache) else vars(halves(cache)[0]).get("layers") or ()
    sizes = (getattr(layer, "max_cache_len", None) for layer in layers)
    return max(filter(None, sizes), default=None)


def limit(cache: Any) -> int | None:
    """The most tokens that it holds, or None, from whichever of the two methods its class has defined."""
    for cls in type(cache).__mro__:
        for name in _LIMITS:
            if name in vars(cls) and cls is not Cache and not (cls is DynamicCache or len(halves(cache)) > 1):
                size = vars(cls)[name](cache)
                return None if size is None or size < 0 else size
    return _capacity(cache)


def get_usable_length(self: Any, new_seq_length: int, layer_idx: int = 0) -> int:
    most, held = limit(self), self.get_seq_length(layer_idx)
    return held if most is None else min(held, most - new_seq_length)


def _old_limit(self: Any, name: str) -> int | None:
    """An override that calls its base gets here too, and must not be asked again."""
    return _capacity(self) if users_method(type(self), name) else limit(self)


def _limit_method(
    name: str, changed_in: Release, is_signed: bool, original: Callable[..., Any] | None
) -> Callable[..., Any]:
    """No limit was None, and from `changed_in` it is -1. `original` is None where the host lacks the method."""

    def get_limit(self: Any, *args: Any, **kwargs: Any) -> Any:
        date = CURRENT if is_compiling() else date_asking(asking_frame(), self)
        if original is not None and not date.is_old:
            return original(self, *args, **kwargs)
        size, may_be_signed = _old_limit(self, name), is_signed and (date.is_old or date.is_stated)
        if size is None and may_be_signed and not date.means_old(changed_in, f"what {name} gives for no limit"):
            return original(self, *args, **kwargs) if original else -1
        return size

    return passing_along(name, get_limit)


def _mask_sizes(original: Callable[..., Any]) -> Callable[..., Any]:
    def get_mask_sizes(self: Any, *args: Any, **kwargs: Any) -> Any:
        if "cache_position" in kwargs:
            args = (kwargs.pop("cache_position"), *args)
        if args and isinstance(args[0], torch.Tensor) and args[0].dim():
            args = (len(args[0]), *args[1:])
        return original(self, *args, **kwargs)

    return get_mask_sizes


def install() -> None:
    seen = property(lambda cache: seen_tokens(halves(cache)[0]), set_seen_tokens)
    if HAS_LAYERS:
        revive(Cache, "_seen_tokens", seen, replaces=True)
    if HAS_LAYERS or "seen_tokens" in vars(Cache):  # read-only since 4.39, and subclasses count in it
        revive(Cache, "seen_tokens", seen, replaces=True)
    if capabilities.asks_max_cache_shape:
        revive(Cache, "get_usable_length", get_usable_length, replaces=True)
    for name, changed_in, is_signed in (
        ("get_max_cache_shape", history.SIGNED_MAX_SHAPE, capabilities.signs_max_cache_shape),
        ("get_max_length", history.SIGNED_MAX_LENGTH, capabilities.signs_max_length),
    ):
        if name in vars(Cache) and is_signed:
            journal.wrap(Cache, name, partial(_limit_method, name, changed_in, is_signed))
        elif name not in vars(Cache) and capabilities.asks_max_cache_shape:
            revive(Cache, name, _limit_method(name, changed_in, is_signed, None))
    if capabilities.mask_sizes_take_length:
        journal.wrap(Cache, "get_mask_sizes", _mask_sizes)
