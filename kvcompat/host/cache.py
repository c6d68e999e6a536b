"""One way to name, read and write the host's cache."""

import inspect
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import torch

from kvcompat import history
from kvcompat.errors import CompatError
from kvcompat.history import CACHE_KEYWORDS
from kvcompat.host.version import VERSION, has

Pair = tuple[torch.Tensor, torch.Tensor]

try:
    from transformers import cache_utils
    from transformers.cache_utils import Cache, DynamicCache
except ImportError:  # before 4.36
    cache_utils = None

    class Cache:  # type: ignore[no-redef]
        """Stands in for the base class, so that no value is an instance of it by accident."""

    class DynamicCache(Cache):  # type: ignore[no-redef]
        """The storage of the first real one."""

        def __init__(self) -> None:
            self.key_cache: list[torch.Tensor] = []
            self.value_cache: list[torch.Tensor] = []

        def get_seq_length(self) -> int:
            return self.key_cache[0].shape[-2] if self.key_cache else 0


HAS_CACHE_CLASSES = cache_utils is not None
_LAYER = getattr(cache_utils, "DynamicLayer", None)
HAS_LAYERS = _LAYER is not None
GROWING_LAYERS = frozenset({_LAYER, getattr(cache_utils, "DynamicSlidingWindowLayer", _LAYER)})

#: Its own SinkCache, if it has one that can be built.
HOST_SINK_CACHES: tuple[Any, ...] = (cache_utils.SinkCache,) if has(history.SINK_CACHE) else ()

#: On a cache with layers, which counts nothing itself: how many more tokens it has seen than its first layer has.
UNHELD = "_kvcompat_unheld"

#: The attributes that `write_pairs` sets, on one release or another.
STORAGE = ("layers", "key_cache", "value_cache", "seen_tokens", "_seen_tokens", UNHELD)


def find_keyword(names: Container[str]) -> str | None:
    return next((keyword for keyword in CACHE_KEYWORDS if keyword in names), None)


def given_cache(arguments: Mapping[str, Any]) -> Any:
    for name in CACHE_KEYWORDS:
        if name in arguments and (cache := arguments[name]) is not None:  # torch 2.1 cannot trace `get`
            return cache
    return None


def without_cache(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if name not in CACHE_KEYWORDS}


def cache_keyword(function: Callable[..., Any]) -> str:
    """The name under which one of transformers' own functions takes the cache."""
    keyword = find_keyword(inspect.signature(function).parameters)
    if keyword is None:
        raise CompatError(
            f"{function.__qualname__} of transformers {VERSION} takes its cache under a name that kvcompat does not "
            "know. Upgrade kvcompat, or install an earlier transformers."
        )
    return keyword


def read_pairs(cache: Any, count: int | None = None) -> list[Pair | None]:
    """The tensors of each layer, or of the first `count`, uncopied. A layer that was never written is None."""
    if _LAYER is None:
        stored = zip(cache.key_cache[:count], cache.value_cache[:count], strict=True)
    else:
        stored = ((getattr(it, "keys", None), getattr(it, "values", None)) for it in cache.layers[:count])  # type: ignore[assignment]
    # Unwritten layers hold None, [] or an empty 1-D tensor, depending on the release.
    return [(keys, values) if getattr(keys, "ndim", 0) > 1 else None for keys, values in stored]


def write_pairs(cache: Any, pairs: Sequence[Pair], seen: int | None = None, keeps_lists: bool = False) -> None:
    """Make a DynamicCache hold exactly these tensors, uncopied. By default it has seen no more than they hold.

    If it `keeps_lists`, another cache that shares those holds the tensors too.
    """
    held = pairs[0][0].shape[-2] if pairs else 0
    seen = held if seen is None else seen

    def put(name: str, items: list[Any]) -> None:
        if keeps_lists:
            getattr(cache, name)[:] = items
        else:
            setattr(cache, name, items)

    if _LAYER is not None:
        put("layers", [plain_layer(*pair) for pair in pairs])
        vars(cache)[UNHELD] = seen - held
        if not pairs and hasattr(cache, "append_new_layers"):  # 4.54 and 4.55 size masks by a first, empty layer
            cache.append_new_layers(0)
        return
    put("key_cache", [keys for keys, _ in pairs])
    put("value_cache", [values for _, values in pairs])
    set_seen_tokens(cache, seen)


def cache_of(pairs: Sequence[Pair], seen: int | None = None) -> Any:
    cache = DynamicCache()
    write_pairs(cache, pairs, seen)
    return cache


def recast(cache: Any, cls: Any, shares_layers: bool = False) -> Any:
    """Another object over the same tensors. Unless it shares the layers too, a model can extend each alone."""
    twin, members = object.__new__(cls), dict(cache.__dict__)
    if not shares_layers:
        members |= {name: members[name].copy() for name in STORAGE[:3] if name in members}
        for index, layer in enumerate(layers := members.get("layers", ())):
            layers[index] = copy = object.__new__(type(layer))
            copy.__dict__ = layer.__dict__.copy()
    twin.__dict__.update(members)
    return twin


def only_grows(cache: Any) -> bool:
    """Whether a model replaces this cache's tensors and never writes into them, so that `recast` forks it."""
    if type(cache) is not DynamicCache:
        return False
    members = vars(cache)
    is_simple = not members.get("offloading") and members.get("cache_processor") is None
    return is_simple and GROWING_LAYERS.issuperset(map(type, members.get("layers", ())))


def plain_layer(keys: torch.Tensor | None = None, values: torch.Tensor | None = None) -> Any:
    """A layer that keeps every token, starting with these."""
    assert _LAYER is not None
    layer = _LAYER()
    if keys is not None:
        vars(layer).update(keys=keys, values=values, dtype=keys.dtype, device=keys.device, is_initialized=True)
    return layer


def is_sliding(layer: Any) -> bool:
    """Whether it grows up to a window, and then drops its oldest tokens."""
    return _LAYER is not None and isinstance(layer, _LAYER) and getattr(layer, "is_sliding", False)


def has_slid(layer: Any) -> bool:
    return is_sliding(layer) and getattr(layer.keys, "ndim", 0) > 1 and layer.keys.shape[-2] < layer.get_seq_length()


def has_slid_at(cache: Any, layer_idx: int) -> bool:
    layers = getattr(cache, "layers", None)
    return isinstance(layers, list) and layer_idx < len(layers) and has_slid(layers[layer_idx])


def slides(cache: Any) -> bool:
    layers = getattr(cache, "layers", None)
    return isinstance(layers, list) and any(map(is_sliding, layers))


class SlidError(CompatError, AttributeError):
    """Also an AttributeError, so that code which probes for the lists goes on to its other branch."""

    def __init__(self) -> None:
        super().__init__(
            "This cache has dropped the tokens that left its sliding window, where old releases kept them all. Name "
            'the release of your code, as in kvcompat.patch(model, written_for="4.47"), or pass a DynamicCache() with '
            "no config."
        )


def check_whole(cache: Any) -> None:
    if any(has_slid(layer) for layer in vars(cache).get("layers", ()) if "sliding_window" in layer.__dict__):
        raise SlidError


def stop_sliding(cache: Any) -> None:
    """Make its sliding layers keep every token from now on."""
    for index, layer in enumerate(cache.layers):
        if type(layer) in GROWING_LAYERS and is_sliding(layer):
            cache.layers[index] = plain_layer(
                *((layer.keys, layer.values) if getattr(layer.keys, "ndim", 0) > 1 else ())
            )


def seen_tokens(cache: Any) -> int:
    """How many tokens the first layer was given, whatever has been cut out of it since."""
    members = vars(cache)
    if _LAYER is None:
        return members.get("seen_tokens", members.get("_seen_tokens", 0))
    layers = members.get("layers")
    return members.get(UNHELD, 0) + (int(layers[0].get_seq_length()) if layers else 0)


def set_seen_tokens(cache: Any, seen: int) -> None:
    members = vars(cache)
    if _LAYER is None:
        members["seen_tokens" if "seen_tokens" in members else "_seen_tokens"] = seen
    else:
        members[UNHELD] = members.get(UNHELD, 0) + seen - seen_tokens(cache)


def is_plain(cache: Any) -> bool:
    """Whether a cache is fully described by its tensors, so that pairs can stand in for it."""
    if type(cache) is not DynamicCache or getattr(cache, "offloading", False):
        return False
    if getattr(cache, "cache_processor", None) is not None:
        return False
    # A sliding layer that has overflowed counts more tokens than it holds.
    pairs = enumerate(read_pairs(cache))
    return all(pair is None or pair[0].shape[-2] == cache.get_seq_length(index) for index, pair in pairs)


def acts_as_cache(value: Any) -> bool:
    """Projects that carry a copy of the cache classes have some that do not derive from transformers' own."""
    return hasattr(value, "get_seq_length")


def halves(cache: Any) -> list[Any]:
    """The cache itself or, of an encoder-decoder's, the one for self-attention and the one for cross-attention."""
    is_both = hasattr(cache, "self_attention_cache")
    return [cache.self_attention_cache, cache.cross_attention_cache] if is_both else [cache]


def allow_loading(*names: Any) -> None:
    """With `weights_only=True`, which asks from torch 2.4 on."""
    if hasattr(torch.serialization, "add_safe_globals"):
        torch.serialization.add_safe_globals(list(names))
