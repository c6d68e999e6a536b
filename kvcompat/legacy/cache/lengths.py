"""What a cache has seen, can use and can hold."""

from collections.abc import Callable
from typing import Any

import torch

from kvcompat import history
from kvcompat.host.cache import HAS_LAYERS, Cache, DynamicCache, halves, seen_tokens, set_seen_tokens
from kvcompat.host.compiler import is_compiling
from kvcompat.host.version import has
from kvcompat.introspection.callers import asking_frame, predates
from kvcompat.introspection.origin import users_method
from kvcompat.journal import journal
from kvcompat.release import Release

_LIMITS = "get_max_cache_shape", "get_max_length"
# A file that compares a limit with a number expects -1 for none.
_MODERN = r"get_max_(length|cache_shape)\(\w*\)\s*([=!]=\s*-1|[<>]=?\s*(0|-1))|\bmasking_utils\b"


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


def _by_caller(name: str, changed_in: Release, original: Callable[..., Any]) -> Callable[..., Any]:
    def get_limit(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_compiling() and predates(asking_frame(), changed_in, _MODERN):
            return _old_limit(self, name)
        return original(self, *args, **kwargs)

    return get_limit


def _mask_sizes(original: Callable[..., Any]) -> Callable[..., Any]:
    def get_mask_sizes(self: Any, *args: Any, **kwargs: Any) -> Any:
        if "cache_position" in kwargs:
            args = (kwargs.pop("cache_position"), *args)
        if args and isinstance(args[0], torch.Tensor) and args[0].dim():
            args = (len(args[0]), *args[1:])
        return original(self, *args, **kwargs)

    return get_mask_sizes


def restore() -> None:
    seen = property(lambda cache: seen_tokens(halves(cache)[0]), set_seen_tokens)
    if HAS_LAYERS:
        journal.set(Cache, "_seen_tokens", seen)
    if HAS_LAYERS or "seen_tokens" in vars(Cache):  # read-only since 4.39, and subclasses count in it
        journal.set(Cache, "seen_tokens", seen)
    if has(history.MAX_CACHE_SHAPE):
        journal.set(Cache, "get_usable_length", get_usable_length)
    for name, changed_in in zip(_LIMITS, (history.SIGNED_MAX_SHAPE, history.SIGNED_MAX_LENGTH), strict=True):
        if name in vars(Cache) and has(changed_in):
            journal.wrap(Cache, name, lambda original, n=name, c=changed_in: _by_caller(n, c, original))  # type: ignore[misc]
        elif name not in vars(Cache) and has(history.MAX_CACHE_SHAPE):
            journal.set(Cache, name, lambda cache, layer_idx=None, name=name: _old_limit(cache, name))
    if has(history.MASK_SIZES_TAKE_LENGTH):
        journal.wrap(Cache, "get_mask_sizes", _mask_sizes)
