"""A bounded cache in a decoder whose forward is not a family's, as in remote code, and in a model around a decoder."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from kvcompat.bridge.run.eviction import claim, is_left_to_model
from kvcompat.dating.functions import named, parameters_of
from kvcompat.errors import CompatError
from kvcompat.eviction import suitability
from kvcompat.eviction.bounded import BoundedCache
from kvcompat.eviction.call import PADDING, Call, is_traceable
from kvcompat.eviction.probe.examination import Hints, examine
from kvcompat.eviction.probe.memory import architecture_of
from kvcompat.eviction.probe.watcher import MisfitError
from kvcompat.host.attention import ATTENTION_FUNCTIONS, takeover, under
from kvcompat.host.cache import given_cache
from kvcompat.host.compiler import constant_for_module, is_compiling, outside_graph
from kvcompat.host.structure import takes_masks_by_kind
from kvcompat.patching import journal


def install() -> None:
    journal.wrap(PreTrainedModel, "_call_impl", _serving)


def _serving(original: Callable[..., Any]) -> Callable[..., Any]:
    def _call_impl(self: Any, *args: Any, **kwargs: Any) -> Any:
        if takeover.call is not None:
            return under(None, _call_impl, self, *args, **kwargs)
        if isinstance(given_cache(kwargs), BoundedCache) and ATTENTION_FUNCTIONS is not None:
            if _is_decoder(self):
                return run(original, self, args, kwargs)
            if _builds_masks(self):
                kwargs = _with_padding_alone(kwargs)
        return original(self, *args, **kwargs)

    return _call_impl


@constant_for_module
def _is_decoder(model: Any) -> bool:
    """The innermost model, which has no other to hand the cache to."""
    parts = list(model._modules.values())
    while parts:
        if isinstance(part := parts.pop(0), PreTrainedModel):
            return False
        if part is not None and not isinstance(part, nn.ModuleList):
            parts += part._modules.values()
    return True


@constant_for_module
def _builds_masks(model: Any) -> bool:
    return takes_masks_by_kind(model.__class__)


def _with_padding_alone(kwargs: dict[str, Any]) -> dict[str, Any]:
    """As Gemma 3's model around its decoder is given masks that are ready, it passes them on."""
    kinds = kwargs.get("token_type_ids")
    if kinds is not None and not is_compiling() and kinds.any():
        raise CompatError(
            f"A {type(given_cache(kwargs)).__name__} cannot let the tokens of an image see later ones, as this model "
            "does. Use a stock cache for a text with images."
        )
    mask = kwargs.get("attention_mask")
    return kwargs if isinstance(mask, dict) else {**kwargs, "attention_mask": {PADDING: mask}}


@constant_for_module
def _parameters(decoder: Any) -> Any:
    return parameters_of(inspect.unwrap(type(decoder).forward))[1:]


def run(call: Callable[..., Any], decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    cache, parameters = given_cache(kwargs), _parameters(decoder)
    arguments = named(parameters, args, kwargs)
    if is_compiling():
        if not is_traceable(cache, arguments):
            return outside_graph(run)(call, decoder, args, kwargs)
        architecture = cache.architecture
    elif is_left_to_model(cache):
        return call(decoder, *args, **kwargs)
    else:
        claim(decoder, cache)
        suitability.check_backend(cache, decoder.config)
        hints = Hints(lambda module, place, size: size**-0.5, partial(_unstated_window, decoder.config))
        find = partial(examine, type(cache).__name__, decoder, call, parameters, arguments, hints)
        architecture = architecture_of(decoder, cache, find)
    return Call(decoder, cache, architecture, arguments).through(partial(call, decoder), parameters)


def _unstated_window(config: Any, index: int) -> None:
    kinds = getattr(config, "layer_types", None)
    slides = getattr(config, "sliding_window", None) and getattr(config, "use_sliding_window", True)
    if slides and not (kinds and kinds[index] == "full_attention"):
        raise MisfitError("has a sliding_window that it builds into a mask of its own")
