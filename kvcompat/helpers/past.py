"""A cache in the form that old code expects, wherever it crosses between that code and transformers."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch

from kvcompat import history
from kvcompat.errors import CompatError
from kvcompat.helpers.cache import as_pairs
from kvcompat.helpers.list_cache import IndexedCache, ListCache, give_lists, only_grows
from kvcompat.history import migration
from kvcompat.history.releases import Release, parse
from kvcompat.host.cache import Cache, DynamicCache, cache_utils
from kvcompat.host.version import RELEASE

HOST_KEYWORD = history.cache_keyword(RELEASE)


def old_cache(cache: Any, written_for: str) -> Any:
    """The same object. If it is a stock `DynamicCache`, it now has the members that it had in that release."""
    return upgraded(cache, parse(written_for))


def upgraded(cache: Any, release: Release, by_host: bool = False) -> Any:
    """`by_host` says that the cache came from transformers, and not from a caller."""
    if type(cache) is DynamicCache:
        if release < history.PREFILLED_LAYERS and only_grows(cache):
            give_lists(cache)
        elif release < history.RELATIVE_CROP:
            cache.__class__ = IndexedCache
        cache.stands_for_pairs = by_host and not getattr(cache, "_is_user_defined", False)
    return cache


def returns_pairs(release: Release, family: str = "") -> bool:
    """Whether a model that was given no `Cache` returned tuples."""
    late = (first for first, families in migration.LATE_CACHES.items() if family in families.split())
    return release < next(late, migration.NO_PAIRS)


def to_old(cache: Any, release: Release, wants_pairs: bool) -> Any:
    """For a cache that comes from transformers. Pairs that hold nothing are None."""
    if not wants_pairs or getattr(cache, "_is_user_defined", False):
        return upgraded(cache, release)
    if hasattr(cache, "cross_attention_cache"):
        own, cross = as_pairs(cache.self_attention_cache), as_pairs(cache.cross_attention_cache)
        return (tuple(a + b for a, b in zip(own, cross, strict=True)) if cross else own) or None
    if only_grows(cache) or getattr(cache, "stands_for_pairs", False):
        return as_pairs(cache) or None
    return cache


def are_pairs(value: Any, size: int = 2) -> bool:
    def is_slot(slot: Any) -> bool:
        is_sized = isinstance(slot, tuple | list | torch.Tensor) and len(slot) == size
        return is_sized and all(getattr(it, "ndim", 0) == 4 for it in slot) and slot[0].shape[2] == slot[1].shape[2]

    return isinstance(value, tuple | list | torch.Tensor) and len(value) > 0 and all(map(is_slot, value))


def to_host(value: Any, into: Any = None) -> Any:
    """Pairs become a new `Cache`, or the content of `into`. Any other layout is left for old code to read."""
    if are_pairs(value, 4):
        halves = (ListCache().hold([tuple(slot)[start : start + 2] for slot in value]) for start in (0, 2))
        return cache_utils.EncoderDecoderCache(*halves)
    if not are_pairs(value):
        return value
    if only_grows(into):
        give_lists(into)
    cache = (into if isinstance(into, ListCache) else ListCache()).hold([tuple(pair) for pair in value])
    cache.stands_for_pairs, cache.seen_tokens = True, cache.get_seq_length()
    return cache


def cache_key(holder: Any, name: str = "past_key_values") -> str:
    """The name under which a mapping or a model's output has its cache. `name` if it has that, or no other."""
    names = getattr(holder, "__dataclass_fields__", None) or (holder.keys() if isinstance(holder, Mapping) else ())
    if name in names:
        return name
    # A plain dictionary may use the word "cache" for something else.
    is_cache = hasattr(holder, "to_tuple") or "cache" not in names or _may_be_cache(holder)
    return next((it for it in ("cache", "past_key_values") if it in names and is_cache), name)


def _may_be_cache(holder: Any) -> bool:
    return isinstance(holder, Mapping) and isinstance(holder["cache"], Cache | tuple | None)


def old_past(cache: Any, written_for: str) -> Any:
    """A cache that was read from a call's keywords, as that release would have passed it."""
    release = parse(written_for)
    is_first = isinstance(cache, Cache) and not cache.get_seq_length() and release < history.STARTS_WITH_A_CACHE
    return to_old(cache, release, is_first or release < history.CACHE_CLASSES)


def past_of(output: Any, written_for: str) -> Any:
    """`output.past_key_values`, as that release gave it."""
    release = parse(written_for)
    return to_old(getattr(output, cache_key(output)), release, returns_pairs(release))


def set_past(holder: Any, value: Any, name: str = "past_key_values") -> None:
    """Replace the cache of a model's output, or of a call's keywords."""
    key = cache_key(holder, name)
    is_mapping = isinstance(holder, dict) and not hasattr(holder, "to_tuple")
    held = holder.get(key) if is_mapping else getattr(holder, key, None)
    value = to_host(value) if isinstance(held, Cache) else value
    if is_mapping:
        holder[key] = value
    else:
        setattr(holder, key, value)


def stored_tokens(cache: Any, layer_idx: int = 0) -> int:
    if cache is None or isinstance(cache, Cache):
        return 0 if cache is None else cache.get_seq_length(layer_idx)
    if not are_pairs(cache[:1]) and not are_pairs(cache[:1], 4):
        raise CompatError("kvcompat cannot tell the length of this cache, whose layers are not (key, value).")
    return cache[0][0].shape[2]


def takes_pairs(function: Callable[..., Any]) -> Callable[..., Any]:
    """Lets current code call a function of tuples: a `Cache` goes in as pairs, and pairs then come out as a `Cache`."""
    place = list(inspect.signature(function).parameters).index("past_key_values")

    @functools.wraps(function)
    def adapted(*args: Any, **kwargs: Any) -> Any:
        given = args[place] if place < len(args) else kwargs.get("past_key_values")
        if not (only_grows(given) or getattr(given, "stands_for_pairs", False)):
            return function(*args, **kwargs)
        if place < len(args):
            return to_host(function(*args[:place], as_pairs(given) or None, *args[place + 1 :], **kwargs))
        return to_host(function(*args, **{**kwargs, "past_key_values": as_pairs(given) or None}))

    return adapted
