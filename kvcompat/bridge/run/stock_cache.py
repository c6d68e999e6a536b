"""Run a stock model on one of the host's own caches, and change only whose that cache is.

The model computes what it would without kvcompat, to the bit. Its caller gets a cache that also reads as pairs.
"""

from collections.abc import Callable, Mapping
from typing import Any

from kvcompat import history
from kvcompat.bridge.call import fits
from kvcompat.caches.ownership import CallersCache
from kvcompat.caches.pairs import Ownership, PairCache
from kvcompat.dating.dates import CURRENT, UNDATED, Date
from kvcompat.history.releases import Release
from kvcompat.host.cache import Cache, DynamicCache, halves, only_grows, recast, without_cache


def takes(cache: Any) -> bool:
    own = None if cache is None else halves(cache)[0]
    return own is None or (isinstance(own, PairCache) and own.is_hosts)


def run(
    forward: Callable[..., Any],
    keyword: str,
    arguments: dict[str, Any],
    given: Any,
    caller: Date,
    ownership: Ownership | None,
    change: Release,
) -> Any:
    own = None if given is None else halves(given)[0]
    callers_cache = CallersCache(
        own,
        ownership,
        change,
        lambda cache: fits(arguments, cache),
        insists=caller is CURRENT,
        caller=caller if own is given else UNDATED,
    )
    if own is not None:
        working = _with_own_half(given, callers_cache.start.for_host())
    else:  # the one that the model would make drops what leaves a sliding window
        keeps_all = caller.is_old and caller.may_be_before(history.PREFILLED_LAYERS) and arguments.get("use_cache")
        working = DynamicCache() if keeps_all else None
    outputs = forward(**without_cache(arguments), **{keyword: working})
    for place, returned in outputs.items() if isinstance(outputs, Mapping) else enumerate(outputs):
        if isinstance(returned, Cache) and only_grows(halves(returned)[0]):
            settled = callers_cache.settle(PairCache.adopt(halves(returned)[0]))
            settled = given if settled is own else _with_own_half(returned, settled)
            if not isinstance(outputs, Mapping):
                return (*outputs[:place], settled, *outputs[place + 1 :])
            outputs[place] = settled  # type: ignore[index]
            break
    return outputs


def _with_own_half(cache: Any, own: Any) -> Any:
    """The keys and values of an encoder never change, so forks share them."""
    if len(halves(cache)) == 1:
        return own
    twin = recast(cache, type(cache), shares_layers=True)
    twin.self_attention_cache = own
    return twin
