"""Whether, and how, a step can be undone."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from kvcompat.caches.crop import cut, has_users_state
from kvcompat.caches.forms import is_object, tensors_in
from kvcompat.caches.pairs import PairCache
from kvcompat.dating.origin import users_method
from kvcompat.errors import CompatError
from kvcompat.eviction.bounded import BoundedCache
from kvcompat.host import layers as host_layers

_NOT_STATE = ("_parameters", "_buffers", "_modules", "_kvcompat", "cos", "sin", "freq", "bias")


def tracks_tokens(model: Any, count: int) -> bool:
    """Whether the user's attention keeps something for each token, such as a score, outside the cache."""
    attentions = (module for module in model.modules() if "Attention" in type(module).__name__)
    held = (
        getattr(value, "__dict__", value) if not isinstance(value, torch.Tensor) else value
        for module in attentions
        if users_method(module, "forward")
        for name, value in vars(module).items()
        if not any(word in name for word in _NOT_STATE)
    )
    return any({count, count + 1}.intersection(tensor.shape[-2:]) for tensor in tensors_in(list(held)))


def is_reversible(cache: Any, seen: int) -> bool:
    """Whether tokens that are added to this cache can be taken off again."""
    if not is_object(cache):
        try:
            cut(copied(cache), seen - 1, seen)
        except CompatError:
            return False
        return True
    if isinstance(cache, BoundedCache) or (users_method(cache, "get_max_length") and cache.get_max_length()):
        return False
    if users_method(cache, "crop"):
        return True
    layers = host_layers.layers_of(cache)
    has_evicted = any(type(layer) is host_layers.Layer and not layer.can_keep(1, seen) for layer in layers)
    return not (has_evicted or has_users_state(cache) or any(type(layer) is host_layers.OtherLayer for layer in layers))


def copied(cache: Any) -> Any:
    """Pairs that a call may change without harm to these."""
    if isinstance(cache, PairCache):
        return cache.working_copy()
    return type(cache)(map(copied, cache)) if type(cache) in (list, tuple) else cache


def checkpoint(cache: Any, seen: int) -> Callable[[], None]:
    """A way to put a cache object back as it is now, even if a step stops between two layers."""
    layers = host_layers.layers_of(cache)
    if all(type(layer) is host_layers.Layer for layer in layers) and is_reversible(cache, seen):
        return lambda: host_layers.keep(cache, host_layers.layers_of(cache), seen, seen)  # and no copy is held
    saved = [(owner, _copy(vars(owner))) for owner in _owners(cache)]

    def restore() -> None:
        for owner, members in saved:
            vars(owner).clear()
            vars(owner).update(_copy(members))

    return restore


def _owners(item: Any) -> Iterator[Any]:
    yield item
    for value in vars(item).values():
        for part in value if isinstance(value, list) else (value,):
            homes = (cls.__module__ for cls in type(part).__mro__)
            if any(
                home.startswith(("transformers.cache_utils", "kvcompat.caches", "kvcompat.eviction")) for home in homes
            ):
                yield from _owners(part) if hasattr(part, "__dict__") else ()


def _copy(item: Any) -> Any:
    if type(item) is dict:
        return {name: _copy(value) for name, value in item.items()}
    if type(item) is list:
        return list(map(_copy, item))
    return item.clone() if type(item) is torch.Tensor else item
