"""Choose how one call of a model's decoder is run: by the host, by the bridge, or by a bounded cache."""

from collections.abc import Callable
from functools import partial
from typing import Any

from kvcompat import history
from kvcompat.bridge import links, state
from kvcompat.bridge.call import DecoderCall, DecoderResult, HostForward, as_asked, option
from kvcompat.bridge.context import as_host
from kvcompat.bridge.detect.convention import Category, stock_release
from kvcompat.bridge.detect.survey import Survey
from kvcompat.bridge.families import Family
from kvcompat.bridge.ownership import calls_for_pairs, ownership_of, take, take_for_update
from kvcompat.bridge.run import cache_attention, eviction, stock_cache, stock_pairs, tuple_attention
from kvcompat.caches.forms import is_pairs
from kvcompat.caches.pairs import Ownership, PairCache
from kvcompat.dating.dates import Date
from kvcompat.dating.origin import users_method
from kvcompat.dating.register import date_of_class
from kvcompat.errors import CompatError
from kvcompat.eviction.bounded import BoundedCache
from kvcompat.history.releases import Release, before
from kvcompat.host import capabilities
from kvcompat.host.cache import HAS_LAYERS, Cache, given_cache, is_plain
from kvcompat.host.compiler import is_compiling
from kvcompat.host.modules import backend_of
from kvcompat.host.outputs import rebuilt
from kvcompat.host.version import RELEASE
from kvcompat.legacy.cache import subclasses

#: Turns the cache that a run has made into the one that the caller gets back.
Settle = Callable[[Any], Any]


def is_needed_for(family: Family, decoder: Any, arguments: dict[str, Any], caller: Date) -> bool:
    """For a model with no old code."""
    cache = given_cache(arguments)
    if eviction.is_for(decoder, cache) or calls_for_pairs(family, decoder, cache, caller):
        return True
    if isinstance(cache, Cache) and _release_of_cache(family, decoder, cache):
        return True
    return _needs_old_attention(decoder, arguments, caller) and (cache is None or is_plain(cache))


def is_traceable(cache: Any) -> bool:
    """Whether the host can be left to run with this cache under `torch.compile`, for a caller that is not old."""
    if isinstance(cache, PairCache):
        return cache.is_hosts and cache.ownership is not Ownership.VALUE
    return not (is_pairs(cache) or isinstance(cache, BoundedCache))


def _is_native(host: HostForward, decoder: Any, arguments: dict[str, Any], found: Survey, given: Any) -> bool:
    """Whether the host's own run is right, so that only the cache that it returns has to change its form."""
    if found.is_translated or host.family.host_returns_tuples or not stock_cache.takes(given):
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
    if eviction.is_for(decoder, given):
        refuse_budget(decoder, given, next((it.source for it in found.layers.values() if it.keyword), None))
        return eviction.run(host, decoder, arguments, found)
    if _is_native(host, decoder, arguments, found, given):
        if found.caller.is_old:
            arguments["use_cache"] = option(decoder, arguments, "use_cache", True)
        forward, change = partial(as_host, host.function, decoder), host.family.milestones.returns_cache
        ownership = ownership_of(host.family, found)
        return stock_cache.run(forward, host.cache_keyword, arguments, given, found.caller, ownership, change)
    if not found.is_translated and (
        release := _release_of_cache(host.family, decoder, given)
        or _release_of_users_attention(host.family, decoder, found)
    ):
        found = found.as_of(release)
    call = DecoderCall(host, decoder, arguments)
    result, settle = (_with_cache if found.is_translated and not found.is_legacy else _with_pairs)(call, found, given)
    changes = {host.cache_keyword: settle(result.cache) if call.use_cache else None}
    if result.attentions is not None:
        changes["attentions"] = result.attentions
    return as_asked(decoder, arguments, rebuilt(result.outputs, **changes))


def _with_cache(call: DecoderCall, found: Survey, given: Any) -> tuple[DecoderResult, Settle]:
    callers_cache = take_for_update(call, found, given)
    is_needed = call.use_cache or callers_cache.is_opaque or callers_cache.start.seen
    return cache_attention.run(
        call, found, callers_cache.working() if is_needed else None, callers_cache.start.seen
    ), callers_cache.settle


def _with_pairs(call: DecoderCall, found: Survey, given: Any) -> tuple[DecoderResult, Settle]:
    callers_cache = take(call, found, given)
    return _run(call, found, callers_cache.start), callers_cache.settle


def _run(call: DecoderCall, found: Survey, cache: PairCache) -> DecoderResult:
    # Up to 4.34 nothing can be put between the model and torch's checkpointing, but those releases take tuples.
    is_reachable = capabilities.has_checkpoint_function or not call.checkpoints
    if found.is_legacy:
        if not is_reachable:
            return stock_pairs.run_as_given(call, found, cache.slots, cache.seen, call.mask)
        return tuple_attention.run(call, found, cache)
    if found.is_stock and is_reachable and _needs_old_attention(call.decoder, call.arguments, found.caller):
        release = stock_release(call.family, found.caller)
        for module in found.attentions:
            links.refresh(module)
        return tuple_attention.run(call, found.as_of(release), cache)
    return stock_pairs.run(call, found, cache)


def _release_of_cache(family: Family, decoder: Any, cache: Any) -> Release | None:
    """For the user's own, old class, which may return other keys than the host sizes its mask for."""
    if not isinstance(cache, Cache) or family.host_takes_tuples or is_compiling():
        return None
    sizes_itself = any(users_method(type(cache), name) for name in ("update", "get_usable_length"))
    if not sizes_itself or not subclasses.is_old(type(cache)):
        return None
    first, date = family.milestones, date_of_class(type(cache), state.written_for(decoder))
    if date.release and first.takes_cache <= date.release:
        return min(date.release, RELEASE)
    is_early = date.is_before(first.cache_position) or subclasses.takes_tables(cache.__class__)
    if not (HAS_LAYERS or state.is_bridged(decoder, date) or (is_early and family.host_rotates_rows)):
        return None
    return min(max(before(first.cache_position if is_early else first.no_present), first.takes_cache), RELEASE)


def _release_of_users_attention(family: Family, decoder: Any, found: Survey) -> Release | None:
    """The user's attention may evict, or keep state on its cache, even if it is written for the host."""
    takes_cache = not family.host_takes_tuples and any(
        it.category is Category.HOST and it.keyword for it in found.conventions
    )
    return RELEASE if takes_cache and backend_of(decoder.config) in ("eager", "sdpa") else None


def _needs_old_attention(decoder: Any, arguments: dict[str, Any], caller: Date) -> bool:
    """Old code masks heads, and reads attention weights without asking for a backend that can give them."""
    wants_weights = option(decoder, arguments, "output_attentions", False) and backend_of(decoder.config) != "eager"
    if not wants_weights and arguments.get("head_mask") is None:
        return False
    change = history.NO_WEIGHTS_UNDER_SDPA if arguments.get("head_mask") is None else history.NO_HEAD_MASK
    return state.is_bridged(decoder, caller) and (caller.is_old or caller.may_be_before(change))


def refuse_budget(decoder: Any, cache: Any, source: str | None) -> None:
    if source and eviction.is_for(decoder, cache):
        raise CompatError(
            f"A {type(cache).__name__} needs the stock forward, which {source} replaces. Use one of them."
        )
