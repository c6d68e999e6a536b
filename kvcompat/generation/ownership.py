"""Taking the caller's cache for the length of `generate`, and giving it back."""

from collections.abc import Mapping
from typing import Any

from kvcompat import history
from kvcompat.bridge.calls.shapes import check_depth
from kvcompat.bridge.ownership import calls_for_pairs, ownership_of
from kvcompat.bridge.run import other_layouts
from kvcompat.caches import tuples
from kvcompat.caches.forms import is_object, is_pairs, slots_of, tensors_in
from kvcompat.caches.ownership import CallersCache, ownership_for
from kvcompat.caches.pairs import PairCache
from kvcompat.caches.token_log import read_log, write_log
from kvcompat.dating.dates import CURRENT, Date
from kvcompat.generation.conventions import Conventions
from kvcompat.generation.request import Request
from kvcompat.generation.resume.matching import agree, rows_of
from kvcompat.generation.settings import lacks
from kvcompat.history.families import first_returning_cache
from kvcompat.history.releases import NEVER, OLDEST
from kvcompat.host.cache import given_cache, halves, is_plain, only_grows, slides
from kvcompat.host.generation import CACHE_KEYWORD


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


def wants_tuples(model: Any, arguments: dict[str, Any], caller: Date) -> bool:
    """Whether this call's release turned the cache that it returned into tuples."""
    name, config = "return_legacy_cache", arguments.get("generation_config") or model.generation_config
    asked = (arguments.pop if lacks(name) and caller.is_old else arguments.get)(name, vars(config).get(name))
    if caller.last == NEVER or is_object(given_cache(arguments)):
        return False
    return caller.is_before(history.GENERATE_RETURNS_CACHE) if asked is None else asked


def with_tuples(outputs: Any) -> Any:
    cache = given_cache(outputs) if isinstance(outputs, Mapping) else None
    if cache is None or not all(isinstance(it, PairCache) or only_grows(it) for it in halves(cache)):
        return outputs
    if any(map(slides, halves(cache))):  # tuples cannot say how many tokens have left
        return outputs
    pairs = tuples.returned(cache.slots if isinstance(cache, PairCache) else other_layouts.from_host(cache))
    write_log(pairs, read_log(cache))
    outputs[CACHE_KEYWORD] = pairs
    return outputs
