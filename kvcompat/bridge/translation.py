"""Choose how one call of a model's stack of layers is run: by the host, by the bridge, or by a bounded cache."""

from collections.abc import Callable
from functools import partial
from typing import Any

from kvcompat import history
from kvcompat.bridge import bounded_run, cache_run, host_run, links, native_run, state, tuple_run
from kvcompat.bridge.call import Call, HostForward, Result, as_asked, option
from kvcompat.bridge.dialect import Kind, stock_release
from kvcompat.bridge.families import Family
from kvcompat.bridge.layout import check_depth
from kvcompat.bridge.lending import Lending
from kvcompat.bridge.ownership import Loan, calls_for_pairs, meaning_of
from kvcompat.bridge.step import as_host
from kvcompat.bridge.survey import Survey
from kvcompat.caches.bounded import BoundedCache
from kvcompat.caches.forms import is_pairs
from kvcompat.caches.pairs import Meaning, PairCache
from kvcompat.dating.dates import CURRENT, Date
from kvcompat.dating.origin import users_method
from kvcompat.dating.register import date_of_class
from kvcompat.errors import CompatError
from kvcompat.history.releases import Release, before
from kvcompat.host.cache import HAS_LAYERS, Cache, given_cache, is_plain
from kvcompat.host.compiler import is_compiling
from kvcompat.host.outputs import rebuilt
from kvcompat.host.version import RELEASE, has
from kvcompat.legacy import backends
from kvcompat.legacy.cache import subclasses

#: Turns the cache that a run has made into the one that the caller gets back.
Settle = Callable[[Any], Any]


def is_needed_for(family: Family, decoder: Any, arguments: dict[str, Any], caller: Date) -> bool:
    """For a model with no old code."""
    cache = given_cache(arguments)
    if bounded_run.is_for(decoder, cache) or calls_for_pairs(family, decoder, cache, caller):
        return True
    if isinstance(cache, Cache) and _release_of_cache(family, decoder, cache):
        return True
    return _needs_old_attention(decoder, arguments, caller) and (cache is None or is_plain(cache))


def is_traceable(cache: Any) -> bool:
    """Whether the host can be left to run with this cache under `torch.compile`, for a caller that is not old."""
    if isinstance(cache, PairCache):
        return cache.is_hosts and cache.meaning is not Meaning.VALUE
    return not (is_pairs(cache) or isinstance(cache, BoundedCache))


def _is_native(host: HostForward, decoder: Any, arguments: dict[str, Any], found: Survey, given: Any) -> bool:
    """Whether the host's own run is right, so that only the cache that it returns has to change its form."""
    if found.is_translated or host.family.host_returns_tuples or not native_run.takes(given):
        return False
    if _needs_old_attention(decoder, arguments, found.caller) or (found.caller.is_old and not found.is_stock):
        return False
    if given is None:
        return True
    mask, ids = arguments.get("attention_mask"), arguments.get("input_ids")
    tokens = arguments.get("inputs_embeds") if ids is None else ids
    if tokens is None or not found.caller.is_old:
        return True
    is_covered = mask is None or mask.shape[-1] == given.seen + tokens.shape[1]
    return is_covered and given.is_whole and len(given) == len(found.attentions) and len(given[0][0]) == len(tokens)


def translate(host: HostForward, decoder: Any, arguments: dict[str, Any], found: Survey) -> Any:
    given = given_cache(arguments)
    if bounded_run.is_for(decoder, given):
        refuse_budget(decoder, given, next((it.source for it in found.layers.values() if it.keyword), None))
        return bounded_run.run(host, decoder, arguments, found)
    if _is_native(host, decoder, arguments, found, given):
        if found.caller.is_old:
            arguments["use_cache"] = option(decoder, arguments, "use_cache", True)
        forward, change = partial(as_host, host.function, decoder), host.family.milestones.returns_cache
        meaning = meaning_of(host.family, found)
        return native_run.run(forward, host.cache_keyword, arguments, given, found.caller, meaning, change)
    if not found.is_translated and (
        release := _release_of_cache(host.family, decoder, given) or _own_release(host.family, decoder, found)
    ):
        found = found.as_of(release)
    call = Call(host, decoder, arguments)
    result, settle = (_with_cache if found.is_translated and not found.is_legacy else _with_pairs)(call, found, given)
    changes = {host.cache_keyword: settle(result.cache) if call.use_cache else None}
    if result.attentions is not None:
        changes["attentions"] = result.attentions
    return as_asked(decoder, arguments, rebuilt(result.outputs, **changes))


def _with_cache(call: Call, found: Survey, given: Any) -> tuple[Result, Settle]:
    lending = Lending(call, found, given)
    is_needed = call.use_cache or lending.loan is None or lending.seen
    return cache_run.run(call, found, lending.working() if is_needed else None, lending.seen), lending.settle


def _with_pairs(call: Call, found: Survey, given: Any) -> tuple[Result, Settle]:
    loan = Loan(
        given, meaning_of(call.family, found), call.family.milestones.returns_cache, call.fits, found.caller is CURRENT
    )
    check_depth(len(loan.start), len(found.attentions))
    return _run(call, found, loan.start), loan.settle


def _run(call: Call, found: Survey, cache: PairCache) -> Result:
    # Up to 4.34 nothing can be put between the model and torch's checkpointing, but those releases speak tuples.
    is_reachable = has(history.CHECKPOINT_FUNCTION) or not call.checkpoints
    if found.is_legacy:
        if not is_reachable:
            return host_run.run_as_given(call, found, cache.slots, cache.seen, call.mask)
        return tuple_run.run(call, found, cache)
    if found.is_stock and is_reachable and _needs_old_attention(call.decoder, call.arguments, found.caller):
        release = stock_release(call.family, found.caller)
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
    first, date = family.milestones, date_of_class(type(cache), state.written_for(decoder))
    if date.release and first.takes_cache <= date.release:
        return min(date.release, RELEASE)
    is_early = date.predates(first.cache_position) or subclasses.takes_tables(cache.__class__)
    if not (HAS_LAYERS or state.is_bridged(decoder, date) or (is_early and has(first.rotates_rows))):
        return None
    return min(max(before(first.cache_position if is_early else first.no_present), first.takes_cache), RELEASE)


def _own_release(family: Family, decoder: Any, found: Survey) -> Release | None:
    """The user's attention may evict, or keep state on its cache, even if it is written for the installed release."""
    takes_cache = not family.host_speaks_tuples and any(it.kind is Kind.HOST and it.keyword for it in found.dialects)
    return RELEASE if takes_cache and backends.of(decoder.config) in ("eager", "sdpa") else None


def _needs_old_attention(decoder: Any, arguments: dict[str, Any], caller: Date) -> bool:
    """Old code masks heads, and reads attention weights without asking for a backend that can give them."""
    wants_weights = option(decoder, arguments, "output_attentions", False) and backends.of(decoder.config) != "eager"
    if not wants_weights and arguments.get("head_mask") is None:
        return False
    change = history.NO_WEIGHTS_UNDER_SDPA if arguments.get("head_mask") is None else history.NO_HEAD_MASK
    return state.is_bridged(decoder, caller) and (caller.is_old or caller.may_predate(change))


def refuse_budget(decoder: Any, cache: Any, source: str | None) -> None:
    if source and bounded_run.is_for(decoder, cache):
        raise CompatError(
            f"A {type(cache).__name__} needs the stock forward, which {source} replaces. Use one of them."
        )
