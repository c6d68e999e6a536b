"""A decoder is examined once, and again only when it has changed."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from kvcompat.dating.origin import is_users_class
from kvcompat.eviction.architecture import Architecture
from kvcompat.eviction.bounded import BoundedCache

_known: WeakKeyDictionary[Any, tuple[Any, Architecture]] = WeakKeyDictionary()


def _state(decoder: Any) -> Any:
    """What an architecture depends on, as far as a change in it shows."""
    state: list[Any] = [repr(vars(decoder.config))]
    for module in decoder.modules():
        state += [type(module), id(module), "forward" in vars(module)]
        state += [(it.dtype, it.is_inference() or it._version) for it in module._parameters.values() if it is not None]
        state += [it.tolist() for name, it in module._buffers.items() if "inv_freq" in name and not it.is_meta]
    return state


def _hooks(decoder: Any) -> tuple[Any, ...] | None:
    modules = list(decoder.modules())
    if any(is_users_class(type(module)) or "forward" in vars(module) for module in modules):
        return None
    own = (hooks for module in modules for hooks in (module._forward_hooks, module._forward_pre_hooks))
    return _global_forward_hooks, _global_forward_pre_hooks, *own


def architecture_of(decoder: Any, cache: BoundedCache, find: Callable[[], tuple[Architecture, bool]]) -> Architecture:
    """`find` also says whether its result may be kept for other caches."""
    state, known = _known.get(decoder, (None, None))
    if known is not None and known is cache.architecture:
        return known
    now = _state(decoder)
    if known is None or state != now:
        found, holds = find()
        known = replace(found, hooks=_hooks(decoder))
        _known[decoder] = now if holds else None, known
    return known
