"""`key_cache` and `value_cache`, on releases that keep the tensors in layers."""

import copy
from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch

from kvcompat import history
from kvcompat.dating.callers import accessing_frame, called_by_host
from kvcompat.host.cache import (
    GROWING_LAYERS,
    HAS_LAYERS,
    Cache,
    check_whole,
    is_sliding,
    plain_layer,
    seen_tokens,
    set_seen_tokens,
)
from kvcompat.legacy.attributes import absent, is_hidden
from kvcompat.legacy.calls import date_asking
from kvcompat.patching import journal

# On a layer: what old code put there that is no tensor, such as a placeholder. The host takes that layer for empty.
_ASIDE = "_kvcompat_aside"
_ABSENT: Any = object()
_SHARED = object()
#: For each cache, the one whose list it was last given on each side.
_sources: WeakKeyDictionary[Any, dict[str, Any]] = WeakKeyDictionary()


def _item(layer: Any, side: str) -> Any:
    tensor = getattr(layer, side, None)
    return vars(layer).get(_ASIDE, {}).get(side, _ABSENT) if tensor is None else tensor


def read(cache: Any, side: str) -> list[Any]:
    """The "keys" or the "values" of the layers, up to the last that has any. Skipped layers hold []."""
    items = [layer.__dict__.get(side) for layer in cache.layers]
    if type(None) not in map(type, items):
        return items
    items = [_item(layer, side) for layer in cache.layers]
    while items and items[-1] is _ABSENT:
        items.pop()
    return [[] if item is _ABSENT else item for item in items]


def _put(cache: Any, side: str, index: int, item: Any) -> None:
    layers, seen = cache.layers, seen_tokens(cache)
    layers.extend(plain_layer() for _ in range(index + 1 - len(layers)))
    if (
        is_sliding(layers[index]) and type(layers[index]) in GROWING_LAYERS
    ):  # it would go on counting the tokens that were there
        layers[index] = plain_layer(layers[index].keys, layers[index].values)
    members, is_tensor = vars(layers[index]), isinstance(item, torch.Tensor)
    members[side] = item if is_tensor else None
    if not is_tensor or _ASIDE in members:
        members[_ASIDE] = {**members.get(_ASIDE, {}), side: item}
        if is_tensor or item is _ABSENT:
            del members[_ASIDE][side]
    if side == "keys":
        members["is_initialized"] = is_tensor
        if is_tensor:
            members.update(dtype=item.dtype, device=item.device)
        if index == 0:
            set_seen_tokens(cache, seen)


def _write(cache: Any, side: str, items: list[Any]) -> None:
    for index in range(max(len(items), len(cache.layers))):
        item = items[index] if index < len(items) else _ABSENT
        if index >= len(cache.layers) or _item(cache.layers[index], side) is not item:
            _put(cache, side, index, item)


def _changing(name: str) -> Callable[..., Any]:
    def method(self: "LayerList", *args: Any, **kwargs: Any) -> Any:
        result = getattr(list, name)(self.refreshed(), *args, **kwargs)
        _write(self.cache, self.side, list.copy(self))
        return result

    return method


def _reading(name: str) -> Callable[..., Any]:
    return lambda self, *args: getattr(list, name)(self.refreshed(), *args)


class LayerList(list[Any]):
    """One side of a cache's layers. It is a real list, since `torch.stack` and its kin take nothing else."""

    def __init__(self, cache: Any, side: str) -> None:
        super().__init__(read(cache, side))
        self.cache, self.side = cache, side

    def refreshed(self) -> "LayerList":
        list.__init__(self, read(self.cache, self.side))
        return self

    def __getitem__(self, index: Any) -> Any:
        layers = self.cache.layers
        if type(index) is int and 0 <= index < len(layers) and (item := _item(layers[index], self.side)) is not _ABSENT:
            return item
        if (
            type(index) is int
            and index >= len(self)
            and date_asking(accessing_frame()).release in history.PLACEHOLDER_LAYERS
        ):
            return []
        return list.__getitem__(self.refreshed(), index)

    def __setitem__(self, index: Any, item: Any) -> None:
        if type(index) is int and 0 <= index < list.__len__(self):
            list.__setitem__(self, index, item)
            _put(self.cache, self.side, index, item)
        else:
            _changing("__setitem__")(self, index, item)

    def __iter__(self) -> Iterator[Any]:
        return iter(read(self.cache, self.side))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return list, (list(self),)

    __len__, __eq__, __repr__, copy = map(_reading, ("__len__", "__eq__", "__repr__", "copy"))
    append, extend, insert, pop, clear = map(_changing, ("append", "extend", "insert", "pop", "clear"))
    reverse, __delitem__, __iadd__ = map(_changing, ("reverse", "__delitem__", "__iadd__"))


def _assign(cache: Any, side: str, items: Any) -> None:
    """Caches that are given each other's lists see each other's updates, until one gets other lists."""
    sources = _sources.setdefault(cache, {})
    if _SHARED in sources.values():
        sources.clear()
    cache.layers = [copy.copy(layer) for layer in cache.layers]  # a shallow copy shares them
    sources[side] = items.cache if isinstance(items, LayerList) and items.side == side else None
    _write(cache, side, list(items))
    lender = sources[side]
    if lender is not None and lender is not cache and sources.get("keys") is sources.get("values"):
        seen, cache.layers = seen_tokens(cache), lender.layers
        set_seen_tokens(cache, seen)
        _sources[cache], _sources[lender] = {"layers": _SHARED}, {"layers": _SHARED}


class _Side:
    """A cache that keeps something else under the name, or has no layers, keeps an ordinary attribute."""

    def __init__(self, side: str) -> None:
        self.side = side

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, cache: Any, owner: type | None = None) -> Any:
        if cache is None:
            return self
        if self.name in vars(cache):
            return vars(cache)[self.name]
        if not isinstance(vars(cache).get("layers"), list) or is_hidden(accessing_frame(), cache):
            raise absent(type(cache), self.name)
        check_whole(cache)
        return LayerList(cache, self.side)

    def __set__(self, cache: Any, items: Any) -> None:
        if isinstance(items, list | tuple) and isinstance(vars(cache).get("layers"), list) and not called_by_host():
            vars(cache).pop(self.name, None)
            _assign(cache, self.side, items)
        else:
            vars(cache)[self.name] = items

    def __delete__(self, cache: Any) -> None:
        if vars(cache).pop(self.name, _ABSENT) is _ABSENT:
            _write(cache, self.side, [])


def install() -> None:
    if HAS_LAYERS:
        journal.set(Cache, "key_cache", _Side("keys"))
        journal.set(Cache, "value_cache", _Side("values"))
