"""Taking tokens back from any cache."""

import operator
from collections.abc import Callable
from typing import Any

import torch

from kvcompat.caches.entries import shortened
from kvcompat.caches.forms import evicted_from, is_bounded, reported_length, tensors_in
from kvcompat.caches.pairs import PairCache, length_of
from kvcompat.caches.token_log import read_log, write_log
from kvcompat.dating.origin import users_method
from kvcompat.errors import CompatError
from kvcompat.host import layers as host_layers
from kvcompat.host.cache import acts_as_cache, slides


def crop(cache: Any, length: int) -> Any:
    """Keep the first `length` tokens of a cache. A `Cache` changes in place, and tuples are rebuilt. Returns it.

    Where that cannot be done, because the tokens needed are gone, it raises `CompatError` and changes nothing.
    """
    length = operator.index(length)
    if length < 0:
        raise CompatError(f"crop takes the number of tokens to keep, which cannot be {length}.")
    if not isinstance(cache, tuple | list | torch.Tensor) and not acts_as_cache(cache):
        raise CompatError(f"A {type(cache).__name__} is not a key-value cache, so it cannot be cropped.")
    if isinstance(cache, PairCache):
        cache.catch_up()
    log = read_log(cache)
    seen = log.seen if log else reported_length(cache)
    if length >= seen:
        if log and length == seen:
            write_log(cache, log.cropped(length))  # without the last generated token, which comes after them
        return cache
    cropped = cut(cache, length, seen, knows_layout=log is not None)
    if log:
        write_log(cropped, log.cropped(length))
    return cropped


def cut(cache: Any, length: int, seen: int, knows_layout: bool = True) -> Any:
    """`crop`, for a caller that has counted the tokens. A layer that a failed step has reached may hold more."""
    if isinstance(cache, PairCache) and not slides(cache):
        if has_users_state(cache):
            raise _cannot(cache)
        cache.fill(_cut_slots(cache.slots, length, seen, knows_layout=False) if length else [], 0)
    elif isinstance(cache, tuple | list | torch.Tensor):
        slots = _cut_slots(list(map(shortened, cache)), length, seen, knows_layout and not evicted_from(cache))
        return cache[..., :length, :] if isinstance(cache, torch.Tensor) else type(cache)(slots)
    elif not acts_as_cache(cache):
        raise _cannot(cache)
    elif is_bounded(cache):
        cache.crop(length)
    elif users_method(cache, "crop"):
        if (excess := reported_length(cache) - length) > 0:
            cache.crop(-excess)  # the one form that has always meant the same
        if reported_length(cache) != length:
            raise CompatError(f"{type(cache).__name__}.crop left {reported_length(cache)} tokens, not {length}.")
    else:
        layers = host_layers.layers_of(cache)
        if not all(layer.can_keep(length, seen) for layer in layers) or has_users_state(cache):
            raise _cannot(cache)
        host_layers.keep(cache, layers, length, seen)
    return cache


def has_users_state(cache: Any) -> bool:
    """Whether the user's code keeps tensors, such as scores, in the cache beside its keys and values."""
    if isinstance(cache, PairCache):
        return bool(tensors_in(cache.attached))
    if not users_method(cache, "update") and not users_method(cache, "__init__"):
        return False
    return any(tensors_in(value) for name, value in vars(cache).items() if not _is_storage(name))


def _is_storage(name: str) -> bool:
    return name in ("key_cache", "value_cache", "layers") or name.startswith("_kvcompat")


def _cut_slots(slots: list[Any], length: int, seen: int, knows_layout: bool) -> list[Any]:
    """Unless `seen` is the cache's own count, it also shows which axis holds the tokens."""

    def cut_one(item: Any) -> Any:
        if not isinstance(item, torch.Tensor):
            if isinstance(item, tuple | list):
                return type(item)(map(cut_one, item))
            if item is None:
                return None
            raise _cannot(item)
        axes = [axis for axis, size in enumerate(item.shape) if size == seen]
        if item.dim() - 2 in axes:
            return item[..., :length, :]
        if len(axes) == 1 and knows_layout:
            return item.narrow(axes[0], 0, length)
        raise _cannot(slots)

    return [_with_cross_attention(slot, cut_one) for slot in slots]


def _with_cross_attention(slot: Any, cut_one: Callable[[Any], Any]) -> Any:
    """Of four tensors, the last two are over the encoder's tokens."""
    if isinstance(slot, tuple | list) and len(slot) == 4 and length_of(slot[2:]):
        return cut_one(slot[:2]) + slot[2:]
    return cut_one(slot)


def _cannot(cache: Any) -> CompatError:
    kind = "cache" if isinstance(cache, tuple | list | PairCache) else type(cache).__name__
    return CompatError(
        f"This {kind} cannot be cropped: it has evicted tokens, or holds more than keys and values, so its last "
        "entries cannot be taken back. Run the shorter sequence again, with a new cache."
    )
