"""Choose how one call of a model's decoder is run: by the host, by the bridge, or by a bounded cache."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from kvcompat import history
from kvcompat.bridge import links, state
from kvcompat.bridge.call import DecoderCall, DecoderResult, HostForward
from kvcompat.bridge.calls.padding import new_tokens
from kvcompat.bridge.context import as_host, is_generating
from kvcompat.bridge.detect.convention import Category, stock_release
from kvcompat.bridge.detect.survey import Survey
from kvcompat.bridge.families import Family
from kvcompat.bridge.ownership import calls_for_pairs, ownership_of, take, take_for_update
from kvcompat.bridge.run import along_host, cache_attention, eviction, stock_cache, stock_pairs, tuple_attention
from kvcompat.caches.forms import is_pairs, slots_of
from kvcompat.caches.pairs import Ownership, PairCache, length_of
from kvcompat.dating.dates import Date
from kvcompat.dating.origin import users_method
from kvcompat.dating.register import date_of_class
from kvcompat.errors import CompatError
from kvcompat.eviction.bounded import BoundedCache
from kvcompat.history.releases import Release, before
from kvcompat.host import capabilities
from kvcompat.host.cache import HAS_LAYERS, Cache, given_cache, is_plain, read_pairs, slides, without_cache
from kvcompat.host.compiler import is_compiling
from kvcompat.host.modules import backend_of
from kvcompat.host.outputs import as_asked, option, rebuilt
from kvcompat.host.version import RELEASE
from kvcompat.legacy.cache import subclasses

#: Turns the cache that a run has made into the one that the caller gets back.
Settle = Callable[[Any], Any]


def is_needed_for(family: Family, decoder: Any, arguments: dict[str, Any], caller: Date) -> bool:
    """For a model with no old code."""
    cache = given_cache(arguments)
    if eviction.is_for(decoder, cache) or calls_for_pairs(family, decoder, cache, caller):
        return True
    if caller.is_old and is_plain(cache) and _is_uneven(read_pairs(cache)) and family.is_plain(decoder.config):
        return True
    if isinstance(cache, Cache) and family.is_plain(decoder.config) and _release_of_cache(family, decoder, cache):
        return True
    return _needs_old_attention(decoder, arguments, caller) and (
        cache is None or is_plain(cache) or not family.is_plain(decoder.config)
    )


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
    mask, tokens = arguments.get("attention_mask"), new_tokens(arguments)
    if tokens is None or not found.caller.is_old:
        return True
    is_covered = mask is None or mask.shape[-1] == given.seen + tokens.shape[1]
    return is_covered and given.is_whole and len(given) == len(found.attentions) and len(given[0][0]) == len(tokens)


def translate(host: HostForward, decoder: Any, arguments: dict[str, Any], found: Survey) -> Any:
    family, given = host.family, given_cache(arguments)
    if eviction.is_for(decoder, given):
        refuse_budget(decoder, given, next((it.source for it in found.layers.values() if it.keyword), None))
        return eviction.run(host, decoder, arguments, found)
    if not found.windows:  # the survey was skipped
        found = replace(found, windows=[family.window(decoder.config, it) for it in range(len(found.stack))])
    if not family.is_plain(decoder.config) or (_is_beyond_layers(arguments) and not found.is_legacy):
        if not (found.is_translated or family.host_takes_tuples) and _needs_old_attention(
            decoder, arguments, found.caller
        ):
            first = max(family.milestones.takes_cache, family.past.first)
            found = found.as_of(min(RELEASE, max(first, found.caller.clamp(first))))
        return along_host.run(host, decoder, arguments, found)
    if (given is None or is_pairs(given)) and _builds_users_cache(decoder, arguments, found):
        return _with_users_cache(host, decoder, arguments, found)
    if _is_packed(family, arguments, found.caller):
        return _with_packed_slots(host, decoder, arguments, found)
    return _translate_plain(host, decoder, arguments, found)


def _is_beyond_layers(arguments: dict[str, Any]) -> bool:
    """A model around the decoder has built a mask for each kind of layer, or positions with several axes."""
    mask = arguments.get("attention_mask")
    return (isinstance(mask, dict) and len(mask) > 1) or getattr(arguments.get("position_ids"), "ndim", 0) > 2


def _builds_users_cache(decoder: Any, arguments: dict[str, Any], found: Survey) -> bool:
    """Whether the user has replaced the DynamicCache that the old decoder built. Later `generate` brought its own."""
    is_brought = is_generating.get() and not found.caller.is_before(history.STARTS_WITH_A_CACHE)
    is_replaced = any(patch.name == "DynamicCache" and patch.is_dated for patch in found.patches)
    return is_replaced and not (is_brought or found.is_legacy) and option(decoder, arguments, "use_cache", True)


def _with_users_cache(host: HostForward, decoder: Any, arguments: dict[str, Any], found: Survey) -> Any:
    cache = host.family.modeling.DynamicCache.from_legacy_cache(tuple(slots_of(given_cache(arguments))) or None)
    changed = without_cache(arguments) | {host.cache_keyword: cache, "return_dict": True}
    if found.is_translated or is_needed_for(host.family, decoder, changed, found.caller):
        outputs = _translate_plain(host, decoder, changed, found)
    else:
        outputs = as_host(host.function, decoder, **changed)
    if ownership_of(host.family, found) is Ownership.VALUE:
        outputs = rebuilt(outputs, **{host.cache_keyword: cache.to_legacy_cache()})
    return as_asked(decoder, arguments, outputs)


def _is_packed(family: Family, arguments: dict[str, Any], caller: Date) -> bool:
    """`generate` reorders a cache by its first axis, so it is spared an old layout."""
    if isinstance(given := given_cache(arguments), tuple | list) and given:
        return family.is_packed(given[0])
    is_in_loop = is_generating.get() or arguments.get("cache_position") is not None
    return given is None and caller.is_before(family.unpacked_since) and not is_in_loop


def _with_packed_slots(host: HostForward, decoder: Any, arguments: dict[str, Any], found: Survey) -> Any:
    family, batch = host.family, DecoderCall(host, decoder, arguments).batch
    slots = tuple(family.unpacked(slot, batch) for slot in given_cache(arguments) or ())
    changes = {host.cache_keyword: slots or None, "return_dict": True}
    outputs = _translate_plain(host, decoder, without_cache(arguments) | changes, found)
    if (returned := given_cache(outputs)) is not None:
        outputs = rebuilt(outputs, **{host.cache_keyword: tuple(map(family.packed, slots_of(returned)))})
    return as_asked(decoder, arguments, outputs)


def _is_uneven(slots: list[Any]) -> bool:
    """Whether layers differ in length. A gap is another matter, which is refused later."""
    lengths = set(map(length_of, slots))
    return len(lengths) > 1 and 0 not in lengths


def _translate_plain(host: HostForward, decoder: Any, arguments: dict[str, Any], found: Survey) -> Any:
    given = given_cache(arguments)
    if _is_native(host, decoder, arguments, found, given):
        if found.caller.is_old:
            arguments["use_cache"] = option(decoder, arguments, "use_cache", True)
        forward, change = partial(as_host, host.function, decoder), host.family.tuples_end(found.caller)
        ownership = ownership_of(host.family, found)
        return stock_cache.run(forward, host.cache_keyword, arguments, given, found.caller, ownership, change)
    if not found.is_translated and (
        release := _release_of_cache(host.family, decoder, given)
        or _release_of_users_attention(host.family, decoder, found)
        or _release_for_uneven(host.family, given, found.caller)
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
    result = cache_attention.run(call, found, callers_cache.working() if is_needed else None, callers_cache.start.seen)
    if result.cache is None or isinstance(result.cache, PairCache):
        return result, callers_cache.settle
    is_converted = callers_cache.ownership is Ownership.VALUE  # attention has returned a cache of its own
    return result, lambda own: callers_cache.settle(PairCache(own.to_legacy_cache())) if is_converted else own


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
    needs_old = _is_uneven(cache.slots) or _needs_old_attention(call.decoder, call.arguments, found.caller)
    if found.is_stock and is_reachable and needs_old:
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


def _release_for_uneven(family: Family, cache: Any, caller: Date) -> Release | None:
    """The host has one mask for all layers. Under that release's attention, each gets its own."""
    takes_cache = not (family.host_takes_tuples or caller.is_before(family.milestones.takes_cache))
    is_readable = is_plain(cache) or (isinstance(cache, PairCache) and not slides(cache))
    return min(caller.last, RELEASE) if takes_cache and is_readable and _is_uneven(read_pairs(cache)) else None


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
