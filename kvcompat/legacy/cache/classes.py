"""The cache classes that were removed, and the constructors that changed."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from kvcompat.dating.functions import named
from kvcompat.errors import CompatError
from kvcompat.host import capabilities
from kvcompat.host.cache import HAS_LAYERS, Cache, DynamicCache, cache_utils, write_pairs
from kvcompat.host.version import VERSION
from kvcompat.legacy.exports import export
from kvcompat.patching import journal

_STATIC_ARGUMENTS = "config", "max_batch_size", "max_cache_len", "device", "dtype", "layer_device_map"
_STATIC_KINDS = (
    "SlidingWindowCache",
    "HybridCache",
    "HybridChunkedCache",
    "OffloadedStaticCache",
    "OffloadedHybridCache",
)
_QUANTIZERS = {"quanto": "Quanto", "hqq": "HQQ"}
_QUANTIZING = "nbits", "axis_key", "axis_value", "q_group_size", "residual_length"


@dataclasses.dataclass
class CacheConfig:
    """Settings for a cache class."""

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **changes: Any) -> "CacheConfig":
        config = cls(**config_dict)
        config.update(**changes)
        return config

    def to_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def update(self, **changes: Any) -> dict[str, Any]:
        """Returns the changes that name no setting."""
        vars(self).update({name: changes.pop(name) for name in vars(self) if name in changes})
        return changes


@dataclasses.dataclass
class QuantizedCacheConfig(CacheConfig):
    backend: str = "quanto"
    nbits: int = 4
    axis_key: int = 0
    axis_value: int = 0
    q_group_size: int = 64
    residual_length: int = 128
    compute_dtype: torch.dtype = torch.float16
    device: str = "cpu"


@dataclasses.dataclass
class StaticCacheConfig(CacheConfig):
    batch_size: int
    max_cache_len: int
    device: str = "cpu"


def _dynamic(original: Callable[..., None]) -> Callable[..., None]:
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        kwargs.pop("num_hidden_layers", None)
        if "_distributed_cache_data" in kwargs:
            args = (kwargs.pop("_distributed_cache_data"), *args)
        if len(args) == 1 and (args[0] is None or isinstance(args[0], int)):  # it was the number of layers
            args = ()
        if args and HAS_LAYERS and not capabilities.prefills_layers:  # these put the pairs after an empty layer
            original(self, None, *args[1:], **kwargs)
            write_pairs(self, list(args[0] or ()))
        else:
            original(self, *args, **kwargs)

    return __init__


def _static(original: Callable[..., None]) -> Callable[..., None]:
    """The batch size came second, under one name or another."""

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        has_size = (len(args) > 2 and not isinstance(args[2], bool)) or (len(args) == 2 and "max_cache_len" in kwargs)
        if not (has_size or kwargs.keys() & {"batch_size", "max_batch_size"}):
            original(self, *args, **kwargs)
            return
        given = named(_STATIC_ARGUMENTS, args, kwargs)
        size = given.pop("batch_size", None) or given.get("max_batch_size")
        given["max_cache_len"] = given.get("max_cache_len") or given["config"].max_position_embeddings
        original(self, **{**given, "max_batch_size": size})

    return __init__


def _quantized(backend: str, original: Callable[..., None]) -> Callable[..., None]:
    """Its only argument was a `QuantizedCacheConfig`."""

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        config: Any = kwargs.get("cache_config", args[0] if args else None)
        if not hasattr(config, "residual_length"):
            original(self, *args, **kwargs)
            return
        layer = getattr(cache_utils, f"{_QUANTIZERS[backend or config.backend.lower()]}QuantizedLayer", None)
        if layer is None:
            raise CompatError(
                f"transformers {VERSION} cannot build a quantized cache from a QuantizedCacheConfig. "
                "Install 4.56 or later."
            )
        settings = {name: getattr(config, name) for name in _QUANTIZING}
        Cache.__init__(self, layer_class_to_replicate=partial(layer, **settings))

    return __init__


def _export(cls: type) -> None:
    journal.set(cache_utils, cls.__name__, cls)
    export(cls.__name__, cls)


def _revive(name: str, base: Any, *args: Any, **kwargs: Any) -> None:
    """`name` as a class of its own, which is `base` with these first arguments."""

    def __init__(self: Any, *more: Any, **named: Any) -> None:
        base.__init__(self, *args, *more, **kwargs, **named)

    if getattr(cache_utils, name, base) is base:  # an alias would make every static cache an instance
        _export(type(name, (base,), {"__init__": __init__, "__module__": cache_utils.__name__}))


def install() -> None:
    journal.wrap(DynamicCache, "__init__", _dynamic)
    if capabilities.prefills_layers:
        _revive("OffloadedCache", DynamicCache, offloading=True)
        for name in _STATIC_KINDS:
            _revive(name, cache_utils.StaticCache, **({"offloading": True} if "Offloaded" in name else {}))
        for backend, prefix in _QUANTIZERS.items():
            _revive(f"{prefix}QuantizedCache", cache_utils.QuantizedCache, backend)
        for config in (CacheConfig, QuantizedCacheConfig, StaticCacheConfig):
            _export(config)
    if capabilities.has_renamed_static_sizes:
        for name in ("StaticCache", *_STATIC_KINDS):
            if hasattr(cache_utils, name):
                journal.wrap(getattr(cache_utils, name), "__init__", _static)
    if HAS_LAYERS:
        for backend, prefix in (("", ""), *_QUANTIZERS.items()):
            journal.wrap(getattr(cache_utils, f"{prefix}QuantizedCache"), "__init__", partial(_quantized, backend))
