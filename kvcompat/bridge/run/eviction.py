"""Run a stock decoder with a cache that keeps to a budget."""

from functools import partial
from typing import Any

from kvcompat.bridge import state
from kvcompat.bridge.call import HostForward
from kvcompat.bridge.context import as_host
from kvcompat.bridge.detect.convention import Category
from kvcompat.bridge.detect.survey import Survey
from kvcompat.bridge.run import projection
from kvcompat.dating.origin import is_users_class, users_method
from kvcompat.errors import CompatError
from kvcompat.eviction import suitability, takeover
from kvcompat.eviction.architecture import Architecture
from kvcompat.eviction.bounded import BoundedCache
from kvcompat.eviction.call import Call
from kvcompat.eviction.h2o import H2OCache
from kvcompat.eviction.probe.examination import Hints, examine
from kvcompat.eviction.probe.memory import architecture_of
from kvcompat.eviction.sink import SinkCache
from kvcompat.host.cache import HOST_SINK_CACHES, cache_utils, given_cache, without_cache
from kvcompat.host.version import VERSION
from kvcompat.legacy.exports import export
from kvcompat.patching import journal


def install() -> None:
    takeover.install()
    if not HOST_SINK_CACHES:
        export("SinkCache", SinkCache)
        if cache_utils:
            journal.set(cache_utils, "SinkCache", SinkCache)


def is_for(decoder: Any, cache: Any) -> bool:
    """A subclass of the host's SinkCache that has its own `update` is left to the host, where that runs."""
    if isinstance(cache, BoundedCache):
        return True
    return (
        isinstance(cache, HOST_SINK_CACHES)
        and state.is_bridged_for_caller(decoder)
        and not users_method(cache, "update")
    )


def claim(decoder: Any, cache: Any) -> bool:
    """`is_for`, which also turns the host's own SinkCache into kvcompat's, in place."""
    if not is_for(decoder, cache):
        return False
    if isinstance(cache, H2OCache) and not state.is_bridged_for_caller(decoder):
        cache.refuse_unpatched()
    if not isinstance(cache, BoundedCache):
        if cache.get_seq_length():
            raise CompatError("This SinkCache was filled by transformers' own code, before patch. Start a new one.")
        fresh, cls = SinkCache(cache.window_length, cache.num_sink_tokens), type(cache)
        cache.__class__ = SinkCache if cls in HOST_SINK_CACHES else type(cls.__name__, (cls, SinkCache), {})
        vars(cache).update(vars(fresh))
    return True


def is_left_to_model(cache: BoundedCache) -> bool:
    """Only the model's own attention calls `update`."""
    if not users_method(cache, "update"):
        return False
    if isinstance(cache, H2OCache):
        raise CompatError(f"{type(cache).__name__} overrides update, which an H2OCache never calls.")
    return True


def run(host: HostForward, decoder: Any, arguments: dict[str, Any], found: Survey) -> Any:
    family, cache = host.family, given_cache(arguments)
    claim(decoder, cache)
    if not (family.uses_registry or family.has_known_projections):
        raise CompatError(
            f"{type(cache).__name__} does not know how a {family.name} model attends on transformers {VERSION}, where "
            "it does not use ALL_ATTENTION_FUNCTIONS. Use a stock cache."
        )
    # Attention that comes with a decoder class of the user's is that model's own, and is examined like any other.
    is_own = family.uses_registry and is_users_class(type(decoder))
    for convention in found.conventions:
        if convention.category is not Category.STOCK and not (is_own and convention.category is Category.HOST):
            suitability.refuse_users_code(cache, convention.source)
    if is_left_to_model(cache):
        return host.function(decoder, **without_cache(arguments), **{host.cache_keyword: cache})
    suitability.check_pieces(cache, family, decoder, found.attentions)

    def find() -> tuple[Architecture, bool]:
        if not family.uses_registry:
            return projection.describe(family, decoder, found.attentions, host.cache_keyword), True
        window, stock = partial(family.window, decoder.config), () if is_own else found.attentions
        hints = Hints(family.scale, window, family.alibi(decoder), stock, family.host_takes_tuples)
        return examine(
            type(cache).__name__, decoder, partial(as_host, host.function), host.parameters, arguments, hints
        )

    return as_host(step, host, decoder, arguments, architecture_of(decoder, cache, find))


def step(host: HostForward, decoder: Any, arguments: dict[str, Any], architecture: Architecture) -> Any:
    """What is left of a call once the model has been checked."""
    given = decoder, given_cache(arguments), architecture, arguments
    call = Call(*given) if host.family.uses_registry else projection.Projected(host.family, *given)
    return call.through(partial(host.function, decoder), host.parameters)
