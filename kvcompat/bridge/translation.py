"""Choose how one call of a model's stack of layers is run: by the host, by the bridge, or by a bounded cache."""

from collections.abc import Callable
from typing import Any

from kvcompat import history
from kvcompat.bridge import bounded_run, cache_run, host_run, links, state, tuple_run
from kvcompat.bridge.call import Call, HostForward, Result, as_asked, option
from kvcompat.bridge.dialect import Kind, stock_release
from kvcompat.bridge.families import Family
from kvcompat.bridge.layout import check_depth
from kvcompat.bridge.lending import Lending
from kvcompat.bridge.ownership import Loan, calls_for_pairs, meaning_of
from kvcompat.bridge.survey import Survey
from kvcompat.caches.pairs import PairCache
from kvcompat.errors import CompatError
from kvcompat.host.cache import HAS_LAYERS, Cache, given_cache, is_plain
from kvcompat.host.compiler import is_compiling
from kvcompat.host.outputs import rebuilt
from kvcompat.host.version import RELEASE, has
from kvcompat.introspection.origin import users_method
from kvcompat.legacy import backends
from kvcompat.legacy.cache import subclasses
from kvcompat.release import Release, before

#: Turns the cache that a run has made into the one that the caller gets back.
Settle = Callable[[Any], Any]


def is_needed_for(family: Family, decoder: Any, arguments: dict[str, Any]) -> bool:
    """For a model with no old code."""
    cache = given_cache(arguments)
    if bounded_run.is_for(decoder, cache) or calls_for_pairs(family, decoder, cache):
        return True
    if not isinstance(cache, Cache):
        return False
    if _release_of_cache(family, decoder, cache):
        return True
    return state.is_bridged(decoder) and _needs_old_attention(decoder, arguments) and is_plain(cache)


def translate(host: HostForward, decoder: Any, arguments: dict[str, Any], found: Survey) -> Any:
    given = given_cache(arguments)
    if bounded_run.is_for(decoder, given):
        refuse_budget(decoder, given, next((it.source for it in found.layers.values() if it.keyword), None))
        return bounded_run.run(host, decoder, arguments, found)
    if not found.is_translated and (
        release := _release_of_cache(host.family, decoder, given) or _own_release(host.family, decoder, found)
    ):
        found = found.as_of(release)
    call = Call(host, decoder, arguments)
    result, settle = (_with_cache if found.is_translated and not found.is_legacy else _with_pairs)(call, found, given)
    changes = {host.cache_keyword: settle(result.cache) if call.use_cache else None}
    if result.attentions is not None:
        changes["attentions"] = result.attentions
    state.bridge(decoder)
    return as_asked(decoder, arguments, rebuilt(result.outputs, **changes))


def _with_cache(call: Call, found: Survey, given: Any) -> tuple[Result, Settle]:
    lending = Lending(call, found, given)
    is_needed = call.use_cache or lending.loan is None or lending.seen
    return cache_run.run(call, found, lending.working() if is_needed else None, lending.seen), lending.settle


def _with_pairs(call: Call, found: Survey, given: Any) -> tuple[Result, Settle]:
    loan = Loan(given, meaning_of(call.family, call.decoder, found), call.family, call.fits)
    check_depth(len(loan.start), len(found.attentions))
    return _run(call, found, loan.start), loan.settle


def _run(call: Call, found: Survey, cache: PairCache) -> Result:
    # Up to 4.34 nothing can be put between the model and torch's checkpointing, but those releases speak tuples.
    is_reachable = has(history.CHECKPOINT_FUNCTION) or not call.checkpoints
    if found.is_legacy:
        if not is_reachable:
            return host_run.run_as_given(call, found, cache.slots, cache.seen, call.mask)
        return tuple_run.run(call, found, cache)
    if found.is_stock and is_reachable and _needs_old_attention(call.decoder, call.arguments):
        release = stock_release(call.family, state.written_for(call.decoder))
        for module in found.attentions:
            links.refresh(module)
        return tuple_run.run(call, found.as_of(release), cache)
    return host_run.run(call, found, cache)


def _release_of_cache(family: Family, decoder: Any, cache: Any) -> Release | None:
    """For the user's own, old class, which may return other keys than the host sizes its mask for."""
    if not isinstance(cache, Cache) or family.host_speaks_tuples or is_compiling():
        return None
    sizes_itself = any(users_method(type(cache), name) for name in ("update", "get_usable_length"))
    if not sizes_itself or not subclasses.is_old(type(cache)):
        return None
    first, written_for = family.milestones, state.written_for(decoder)
    if written_for and first.takes_cache <= written_for:
        return min(written_for, RELEASE)
    is_early = subclasses.takes_tables(cache.__class__)
    if not (HAS_LAYERS or state.is_bridged(decoder) or (is_early and has(first.rotates_rows))):
        return None
    return min(max(before(first.cache_position if is_early else first.no_present), first.takes_cache), RELEASE)


def _own_release(family: Family, decoder: Any, found: Survey) -> Release | None:
    """The user's attention may evict, or keep state on its cache, even if it is written for the installed release."""
    takes_cache = not family.host_speaks_tuples and any(it.kind is Kind.HOST and it.keyword for it in found.dialects)
    return RELEASE if takes_cache and backends.of(decoder.config) in ("eager", "sdpa") else None


def _needs_old_attention(decoder: Any, arguments: dict[str, Any]) -> bool:
    """Old code masks heads, and reads attention weights without asking for a backend that can give them."""
    wants_weights = backends.of(decoder.config) != "eager" and option(decoder, arguments, "output_attentions", False)
    return wants_weights or arguments.get("head_mask") is not None


def refuse_budget(decoder: Any, cache: Any, source: str | None) -> None:
    if source and bounded_run.is_for(decoder, cache):
        raise CompatError(
            f"A {type(cache).__name__} needs the stock forward, which {source} replaces. Use one of them."
        )
