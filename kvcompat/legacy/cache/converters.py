"""Between a cache and tuples, and between a cache and parts of its batch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from kvcompat.caches.entries import shortened
from kvcompat.caches.forms import is_bounded
from kvcompat.caches.pairs import PairCache
from kvcompat.caches.token_log import read_log, write_log
from kvcompat.host import capabilities
from kvcompat.host.cache import (
    HAS_LAYERS,
    HOST_SINK_CACHES,
    Cache,
    DynamicCache,
    cache_utils,
    seen_tokens,
    set_seen_tokens,
)
from kvcompat.legacy.attributes import revive
from kvcompat.legacy.cache.indexing import entries
from kvcompat.patching import journal

_EncoderDecoderCache: Any = getattr(cache_utils, "EncoderDecoderCache", None)


def _to_legacy_cache(self: Any) -> tuple[tuple[Any, ...], ...]:
    return tuple(entries(self))


def _filled(cache: Any, pairs: Any) -> Any:
    for index, (keys, values) in enumerate(map(shortened, pairs)):
        cache.update(keys, values, index)
    return cache


def _from_pairs(cls: Any, past_key_values: Any = None, num_hidden_layers: int | None = None) -> Any:
    given = past_key_values
    if isinstance(given, HOST_SINK_CACHES) or is_bounded(given):  # a copy of its tensors would never evict
        return given
    pairs = given[:] if isinstance(given, PairCache) else entries(given) if isinstance(given, Cache) else given
    cache, log = _filled(cls(), () if given is None else pairs), read_log(given)
    if log and log.seen == cache.get_seq_length():
        write_log(cache, log)
    return cache


def _from_fours(cls: Any, past_key_values: Any = None) -> Any:
    given = () if past_key_values is None else past_key_values
    layers = (
        entries(given) if isinstance(given, Cache) and not isinstance(given, PairCache) else list(map(shortened, given))
    )
    own = _filled(DynamicCache(), [layer[:2] for layer in layers])
    return cls(own, _filled(DynamicCache(), [layer[2:] for layer in layers if len(layer) > 2]))


def _batch_split(self: Any, full_batch_size: int, split_size: int, num_hidden_layers: int | None = None) -> list[Any]:
    parts = []
    for start in range(0, full_batch_size, split_size):
        layers = [tuple(tensor[start : start + split_size] for tensor in layer) for layer in entries(self)]
        parts.append((DynamicCache if isinstance(self, DynamicCache) else type(self)).from_legacy_cache(layers))
        set_seen_tokens(parts[-1], seen_tokens(self))
    return parts


def _from_batch_splits(cls: Any, splits: Sequence[Any], num_hidden_layers: int | None = None) -> Any:
    by_layer = zip(*map(entries, splits), strict=True)
    return cls.from_legacy_cache([tuple(map(torch.cat, zip(*parts, strict=True))) for parts in by_layer])


def _by_keyword(original: Callable[..., None]) -> Callable[..., None]:
    def __init__(self: Any, *caches: Any, **named: Any) -> None:
        halves = (named.pop(name) for name in ("self_attention_cache", "cross_attention_cache") if name in named)
        original(self, *caches, *halves, **named)

    return __init__


def install() -> None:
    revive(DynamicCache, "from_legacy_cache", classmethod(_from_pairs), replaces=True)
    revive(DynamicCache, "batch_split", _batch_split)
    if _EncoderDecoderCache is not None:
        revive(_EncoderDecoderCache, "from_legacy_cache", classmethod(_from_fours), replaces=True)
        revive(_EncoderDecoderCache, "batch_split", _batch_split)
        journal.wrap(_EncoderDecoderCache, "__init__", _by_keyword)
    for cls in filter(None, (DynamicCache, _EncoderDecoderCache)):
        # 4.54 and 4.55 gave an empty cache a pair of Nones.
        if HAS_LAYERS and not (capabilities.prefills_layers and capabilities.has_legacy_converters):
            revive(cls, "to_legacy_cache", _to_legacy_cache, replaces=True)
        revive(cls, "from_batch_splits", classmethod(_from_batch_splits))
