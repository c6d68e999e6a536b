"""Arguments that old code passes to a stock model by position, in an order that has changed since."""

import inspect
from typing import Any

from kvcompat.bridge import state
from kvcompat.bridge.calls import signatures
from kvcompat.bridge.detect.ranges import Level, range_of
from kvcompat.bridge.detect.usage import Usage
from kvcompat.bridge.families import Family, families_behind
from kvcompat.dating.functions import named
from kvcompat.dating.origin import users_function
from kvcompat.history.releases import Release
from kvcompat.host.cache import find_keyword
from kvcompat.host.compiler import constant_for_module, is_compiling
from kvcompat.host.generation import CACHE_KEYWORD
from kvcompat.host.version import RELEASE
from kvcompat.legacy.calls import old_call

_UNMOVED = 2  # the tokens, and the mask or the cache


def updated(
    family: Family,
    role: str,
    parameters: tuple[str, ...],
    model: Any,
    decoder: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """`model` is the decoder or the head around it, whose stock forward has these `parameters`."""
    if len(args) <= _UNMOVED or (is_compiling() and not _is_old_caller(decoder)):
        return args, kwargs
    release = _release(family, parameters, model, decoder, args)
    if release >= RELEASE:
        return args, kwargs
    given = signatures.by_name(signatures.order(family, role, release), args, kwargs)
    given = {name: value for name, value in given.items() if value is not None or name in parameters}
    return (), signatures.spelled(given, find_keyword(parameters) or CACHE_KEYWORD)


def all_named(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a call of any model, under the names that its forward will give them."""
    names = tuple(inspect.signature(model.forward).parameters) if len(args) > 1 else ("input_ids",)
    for family in families_behind(type(model)) if len(args) > _UNMOVED and not users_function(model.forward) else ():
        if isinstance(model, family.head_class or ()):
            args, kwargs = updated(family, "head", names, model, family.decoder_of(model), args, kwargs)
        elif isinstance(model, family.decoder_class):
            args, kwargs = updated(family, "decoder", names, model, model, args, kwargs)
    return named(names, args, kwargs)


@constant_for_module
def _is_old_caller(decoder: Any) -> bool:
    return state.date_for(decoder).is_old


def _release(family: Family, parameters: tuple[str, ...], model: Any, decoder: Any, args: tuple[Any, ...]) -> Release:
    caller = state.date_for(decoder)
    return caller.release or min(_by_call(family, parameters, model, args), caller.last)


def _by_call(family: Family, parameters: tuple[str, ...], model: Any, args: tuple[Any, ...]) -> Release:
    if context := old_call.get():
        return context.release
    if forward := users_function(model.forward):  # which is passing its own arguments on
        usage, first = Usage(forward, model), family.milestones
        allowed = range_of(family, usage, Level.DECODER, delegates=True)
        for name, change in (("output_attentions", first.bare_layer), ("return_dict", first.no_return_dict)):
            allowed = allowed.until(change) if name in usage.parameters else allowed
        return allowed.last
    has_mask_there = parameters[2] == "cache_position" and getattr(args[2], "ndim", 1) > 1
    return family.plain_release if has_mask_there or len(args) > len(parameters) else RELEASE
