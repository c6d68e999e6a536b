"""Run old attention or layers in a model whose cache or masks only the host understands.

Such are hybrids with recurrent layers, chunked or bidirectional masks, and positions with several axes. The host runs
with its own cache, and each call of old code is translated on the way.
"""

from typing import Any

from kvcompat import history
from kvcompat.bridge.call import DecoderCall, HostForward
from kvcompat.bridge.context import as_host
from kvcompat.bridge.detect.survey import NO_ATTENTION, Survey
from kvcompat.bridge.links import CheckpointLink
from kvcompat.bridge.run import old_layers, other_families
from kvcompat.bridge.run.step import LayerCall, Step
from kvcompat.caches.forms import reported_length
from kvcompat.errors import CompatError
from kvcompat.host import capabilities
from kvcompat.host.cache import DynamicCache, check_whole, given_cache, slides, stop_sliding, without_cache
from kvcompat.host.outputs import as_asked, rebuilt
from kvcompat.host.version import VERSION
from kvcompat.ops.masks import columns_after


def run(host: HostForward, decoder: Any, arguments: dict[str, Any], found: Survey) -> Any:
    family = host.family
    forward = other_families.with_any_cache(family.name, host.function, {*found.attentions, *found.stack})
    if found.release is None or (found.is_legacy and family.host_takes_tuples):
        return as_host(forward, decoder, **arguments)
    if found.is_legacy:
        source = next(it.source for it in (*found.layers.values(), *found.conventions) if it.place or it.release)
        raise CompatError(
            f"{source} takes (key, value) tuples, but on transformers {VERSION} this {family.prefix} model keeps more "
            "in its cache, or builds its masks from it. Call the cache's update in that code, or run it on its own "
            "release."
        )
    call = DecoderCall(host, decoder, arguments)
    if found.release < history.PREFILLED_LAYERS:
        arguments = _with_whole_cache(call, arguments)
    columns = call.columns_by_mask() if call.cache_position is None else call.cache_position
    if columns is None:
        columns = columns_after(reported_length(given_cache(arguments)), call.tokens)
    calls = [
        LayerCall(index, convention, None, attends=found.attentions[index] is not NO_ATTENTION)
        for index, convention in enumerate(found.conventions)
    ]
    step = Step(
        family,
        decoder,
        None,
        old_layers.link(found, calls),
        columns[None] if call.positions is None else call.positions,
        None,
        call.use_cache,
        call.output_attentions,
        columns,
        found.layers,
        found.caller,
        follows_host=True,
    )
    if call.checkpoints:
        CheckpointLink.attach_within(decoder, found.stack)
    outputs = step.run(forward, decoder, **{**arguments, "output_attentions": False, "return_dict": True})
    if call.output_attentions:
        outputs = rebuilt(outputs, attentions=tuple(it.weights for it in calls if it.weights is not None))
    return as_asked(decoder, arguments, outputs)


def _with_whole_cache(call: DecoderCall, arguments: dict[str, Any]) -> dict[str, Any]:
    """Code from before sliding layers reads whole ones."""
    cache = given_cache(arguments)
    if (
        cache is None
        and call.use_cache
        and capabilities.prefills_layers
        and "DynamicCache" in call.family.decoder_names
    ):
        cache = DynamicCache(config=call.decoder.config)
    if not slides(cache):
        return arguments
    check_whole(cache)
    stop_sliding(cache)
    return {**without_cache(arguments), call.host.cache_keyword: cache}
