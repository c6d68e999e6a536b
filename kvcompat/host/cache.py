"""One way to name, read and write the installed release's cache."""

import inspect
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import torch

from kvcompat.errors import CompatError
from kvcompat.host.version import VERSION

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

#: The attributes that `write_pairs` sets, on one release or another.
STORAGE = ("layers", "key_cache", "value_cache", "seen_tokens", "_seen_tokens")

# Newest first.
CACHE_KEYWORDS = ("cache", "past_key_values", "past_key_value", "layer_past")


def find_keyword(names: Container[str]) -> str | None:
    return next((keyword for keyword in CACHE_KEYWORDS if keyword in names), None)


def given_cache(arguments: Mapping[str, Any]) -> Any:
    return next((arguments[name] for name in CACHE_KEYWORDS if arguments.get(name) is not None), None)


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


def read_pairs(cache: Any) -> list[Pair | None]:
    """The tensors of each layer, uncopied. A layer that was never written is None."""
    if _LAYER is None:
        stored = zip(cache.key_cache, cache.value_cache, strict=True)
    else:
        stored = ((layer.keys, layer.values) for layer in cache.layers)  # type: ignore[assignment]
    # Unwritten layers hold None, [] or an empty 1-D tensor, depending on the release.
    return [(keys, values) if getattr(keys, "ndim", 0) > 1 else None for keys, values in stored]


def write_pairs(cache: Any, pairs: Sequence[Pair], seen: int) -> None:
    """Make a DynamicCache hold exactly these tensors, uncopied."""
    if _LAYER is not None:
        cache.layers = [_layer(*pair) for pair in pairs]
        if not pairs and hasattr(cache, "append_new_layers"):  # 4.54 and 4.55 size masks by a first, empty layer
            cache.append_new_layers(0)
        return
    cache.key_cache = [keys for keys, _ in pairs]
    cache.value_cache = [values for _, values in pairs]
    vars(cache)["seen_tokens" if "seen_tokens" in vars(cache) else "_seen_tokens"] = seen


def _layer(keys: torch.Tensor, values: torch.Tensor) -> Any:
    assert _LAYER is not None
    layer = _LAYER()
    vars(layer).update(keys=keys, values=values, dtype=keys.dtype, device=keys.device, is_initialized=True)
    return layer


def is_plain(cache: Any) -> bool:
    """Whether a cache is fully described by its tensors, so that pairs can stand in for it."""
    if type(cache) is not DynamicCache or getattr(cache, "offloading", False):
        return False
    if getattr(cache, "cache_processor", None) is not None:
        return False
    # A sliding layer that has overflowed counts more tokens than it holds.
    pairs = enumerate(read_pairs(cache))
    return all(pair is None or pair[0].shape[-2] == cache.get_seq_length(index) for index, pair in pairs)
