"""Taking the caller's cache for the length of `generate`, and giving it back."""

from typing import Any

from kvcompat.bridge.calls.shapes import check_depth
from kvcompat.bridge.ownership import calls_for_pairs, ownership_of
from kvcompat.caches.forms import is_object, is_pairs, slots_of, tensors_in
from kvcompat.caches.ownership import CallersCache, ownership_for
from kvcompat.caches.pairs import PairCache
from kvcompat.caches.token_log import read_log, write_log
from kvcompat.dating.dates import CURRENT
from kvcompat.generation.conventions import Conventions
from kvcompat.generation.request import Request
from kvcompat.generation.resume.matching import agree, rows_of
from kvcompat.history.families import first_returning_cache
from kvcompat.history.releases import OLDEST
from kvcompat.host.cache import is_plain, only_grows


def is_wanted_empty(cache: Any, conventions: Conventions) -> bool:
    """Old code expects None, not empty pairs. What cannot be measured is left to the model's own hooks."""
    if is_object(cache):
        return conventions.knows_cache_objects
    if not is_pairs(cache):
        return cache is not None
    return any(slot is not None and not tensors_in(slot) for slot in cache)


def take(request: Request, conventions: Conventions) -> CallersCache | None:
    """For the caches that stand for tuples, whose owner decides whether they change."""
    family, decoder, given = conventions.family, conventions.decoder, request.cache
    if is_object(given) or not (
        isinstance(given, PairCache) or (family and calls_for_pairs(family, decoder, given, conventions.caller))
    ):
        return None

    def is_continued(cache: PairCache) -> bool:
        if (log := read_log(cache)) is None or log.rows != len(tokens := request.tokens()):
            return False
        if request.mask is not None and request.mask.shape[1] > tokens.shape[1]:
            return request.mask.shape[1] - tokens.shape[1] - cache.seen in (0, 1)
        rows = zip(rows_of(log.tokens[:, : log.seen]), rows_of(tokens), strict=True)
        return all(len(old) < len(new) and agree(old, new).all() for old, new in rows)

    def fits(cache: PairCache) -> bool:
        """Of a cache and what a model has since made of it, the longer one that the input continues."""
        is_outgrown = cache is given and cache.line is not None and is_continued(cache.line.latest)
        return is_continued(cache) and not is_outgrown

    caller = conventions.caller
    change = family.tuples_end(caller) if family else first_returning_cache(request.model.config.model_type)
    ownership = ownership_of(family, conventions.found) if family else ownership_for(caller, change)
    callers_cache = CallersCache(given, ownership, change, fits, insists=caller is CURRENT)
    if family and not callers_cache.start.is_hosts and (conventions.found.is_legacy or not conventions.release):
        check_depth(len(callers_cache.start), len(conventions.found.attentions))
    return callers_cache


def settled(callers_cache: CallersCache | None, given: Any, final: Any) -> Any:
    """What the caller gets back."""
    if is_object(given) and final is not given and is_plain(given):  # a model that takes tuples was handed an object
        callers_cache = CallersCache(given, None, OLDEST, bool)
    is_hosts = only_grows(final) and not is_object(given)
    if callers_cache is None or (is_object(final) and not (is_plain(final) or is_hosts)):
        return final
    log = read_log(final)
    pairs = (
        final.fork()
        if isinstance(final, PairCache)
        else PairCache.adopt(final)
        if is_hosts
        else PairCache(slots_of(final))
    )
    result = callers_cache.settle(pairs)
    write_log(result, log)
    return result
