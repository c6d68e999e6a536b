"""The ownership of the cache that a decoder is given, and the form in which one goes back."""

from typing import Any

from kvcompat import history
from kvcompat.bridge import state
from kvcompat.bridge.call import DecoderCall
from kvcompat.bridge.calls.shapes import check_depth
from kvcompat.bridge.detect.survey import Survey
from kvcompat.bridge.families import Family
from kvcompat.caches.forms import is_object, is_pairs
from kvcompat.caches.ownership import CallersCache, ownership_for
from kvcompat.caches.pairs import Ownership, PairCache
from kvcompat.dating.dates import CURRENT, Date
from kvcompat.history.releases import OLDEST
from kvcompat.host import capabilities
from kvcompat.host.cache import Cache, DynamicCache, check_whole, is_plain, slides, stop_sliding


def calls_for_pairs(family: Family, decoder: Any, cache: Any, caller: Date) -> bool:
    """Whether a model with no old attention, given this cache, is to return pairs. Other calls are the host's."""
    if isinstance(cache, PairCache) or (is_pairs(cache) and not family.host_returns_tuples):
        is_wanted = True
    elif not state.is_bridged(decoder, caller):
        return False
    elif isinstance(cache, Cache):
        is_wanted = family.host_takes_tuples or (capabilities.copies_given_cache and is_plain(cache))
    else:
        keeps_all = caller.is_old and caller.may_be_before(history.PREFILLED_LAYERS)
        is_wanted = keeps_all or caller.may_be_before(family.tuples_end(caller)) or family.host_returns_tuples
    return is_wanted and not vars(decoder.config).get("add_cross_attention")


def ownership_of(family: Family, found: Survey) -> Ownership | None:
    """What the code that calls this model expects to happen to the caches it returns, if that is known."""
    change = family.tuples_end(found.caller)
    if ownership := ownership_for(found.caller, change):
        return ownership
    if found.release is None:
        return Ownership.VALUE if family.host_returns_tuples else None
    return Ownership.VALUE if found.release < change else Ownership.IN_PLACE if found.earliest >= change else None


def take(call: DecoderCall, found: Survey, given: Any, is_opaque: bool = False) -> CallersCache:
    """The cache that a decoder was given."""
    change, insists = call.family.tuples_end(found.caller), found.caller is CURRENT
    callers_cache = CallersCache(
        given, ownership_of(call.family, found), change, call.fits, insists, is_opaque, found.caller
    )
    if found.is_legacy or not found.is_translated:  # attention that takes a Cache finds its own layer in it
        check_depth(len(callers_cache.start), len(found.attentions))
    return callers_cache


def take_for_update(call: DecoderCall, found: Survey, given: Any) -> CallersCache:
    """The same, for old code that updates a Cache in place."""
    is_value = ownership_of(call.family, found) is Ownership.VALUE
    knows_sliding = (found.release or OLDEST) >= history.PREFILLED_LAYERS and not is_value
    if given is None and knows_sliding and call.use_cache:
        made = DynamicCache(config=call.decoder.config)
        given = made if slides(made) else None
    if is_object(given) and slides(given) and not knows_sliding:
        check_whole(given)  # code from before sliding layers reads whole ones
        stop_sliding(given)
    return take(call, found, given, is_opaque=is_object(given) and (slides(given) or not is_plain(given)))
