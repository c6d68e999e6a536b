"""`explain`: what was found in a model, and what is translated."""

import sys
from itertools import groupby
from types import FunctionType
from typing import Any

import torch

from kvcompat import history
from kvcompat.bridge import state
from kvcompat.bridge.detect.convention import OLD_CATEGORIES, Category, Convention
from kvcompat.bridge.detect.survey import Survey, survey
from kvcompat.bridge.families import Family, decoders
from kvcompat.bridge.ownership import ownership_of
from kvcompat.caches.pairs import Ownership
from kvcompat.dating.dates import Date
from kvcompat.dating.origin import users_classes, users_function, users_method
from kvcompat.dating.register import date_of_class, date_of_function, register
from kvcompat.errors import CompatError
from kvcompat.generation.conventions import convention_for, users_hook
from kvcompat.history.releases import spell
from kvcompat.host import capabilities
from kvcompat.host.generation import CONVENTION, PREPARE, UPDATE, end_of
from kvcompat.host.version import VERSION
from kvcompat.loading.authorship import models_in
from kvcompat.patching import process

_OWNERSHIP = {
    Ownership.VALUE: "left unchanged when passed back, so one prefix serves many continuations",
    Ownership.IN_PLACE: "updated in place when passed back",
    None: "if one is passed back twice, its mask or positions decide whether it was updated; else set written_for",
}


def explain(model: Any) -> str:
    """A printable report on a model. It changes nothing, and reports a refusal instead of raising it."""
    lines = [f"{type(model).__name__} on transformers {VERSION}"]
    try:
        parts = models_in(model)
        caller = state.date_for(parts[0])
        lines += _dates(model, parts[0], caller)
        for family, decoder in (found := decoders(model)):
            lines += _describe(family, decoder, caller)
        if not found:
            lines += _status(parts[0], caller, is_old=False)
            own = users_method(parts[0], "forward")
            lines.append(f"forward: {_located(own) if own else 'stock'}")
        for part in parts:
            lines += _hooks(part) if hasattr(part, "generate") else []
        lines += _dtype(parts[0], caller)
    except CompatError as error:
        lines.append(f"refused: {error}")
    return "\n  ".join(lines)


def _dates(model: Any, outermost: Any, caller: Date) -> list[str]:
    """Of the caller, and of each module that has code in the model."""
    patched, dates = state.written_for(outermost), [caller]
    for module in model.modules():
        methods = (getattr(module, name, None) for name in ("forward", "_attn", "_update_causal_mask", PREPARE, UPDATE))
        hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
        dates += [date_of_function(it, patched) for it in map(users_function, (*methods, *hooks)) if it]
        dates += [date_of_class(cls, patched) for cls in users_classes(type(module))]
    lines = [f"date of {date.module}{', the caller' * (date == caller)}: {date}" for date in dict.fromkeys(dates)]
    lines += dict.fromkeys(f"note: {note}" for date in dates for note in date.notes)
    for name, release in register.circumstances.statements.named.items():
        if not any(f"{date.module}.".startswith(f"{name}.") for date in dates):
            unused = "" if name in sys.modules else "; nothing of that name has been imported"
            lines.append(f"date of {name}: {spell(release)} (written_for[{name!r}]){unused}")
    return lines


def _status(model: Any, caller: Date, is_old: bool) -> list[str]:
    is_bridged = process.is_installed and (is_old or state.is_bridged(model, caller))
    return [f"bridged: {'yes' if is_bridged else 'no; call kvcompat.patch(model)'}"]


def _describe(family: Family, decoder: Any, caller: Date) -> list[str]:
    found = survey(family, decoder, caller, is_requested=True)
    lines = [f"family: {family.prefix}", *_status(decoder, caller, found.is_translated)]
    for description, group in groupby(enumerate(found.conventions), lambda item: _attention(item[1], found)):
        first, *others = (index for index, _ in group)
        lines.append(f"layers {first}-{others[-1]}: {description}" if others else f"layer {first}: {description}")
    for outer in dict.fromkeys(filter(None, (*found.layers.values(), found.decoder))):
        lines.append(f"around them: {outer.source}, called as on {spell(outer.release)}{_place(outer)}")
    if process.is_installed and (found.is_translated or state.is_bridged(decoder, caller)):
        lines.append("caches given: tuples, lists, stacked tensors or a Cache")
        lines.append(f"caches returned: index as pairs; {_OWNERSHIP[ownership_of(family, found)]}")
    return lines


def _place(convention: Convention) -> str:
    return f" ({convention.place})" if convention.place else ""


def _attention(convention: Convention, found: Survey) -> str:
    if convention.category in OLD_CATEGORIES:
        return (
            f"{convention.source}, {'tuple' if convention.category is Category.TUPLE else 'Cache'} convention as of "
            f"{spell(convention.release)}; its cache, mask, positions and results are translated{_place(convention)}"
        )
    if found.is_translated:
        return f"{convention.source}, run as on {spell(convention.release)}{_place(convention)}"
    return f"{convention.source}, in step with this release; not translated{_place(convention)}"


def _located(function: FunctionType) -> str:
    return f"{function.__qualname__} ({function.__code__.co_filename}:{function.__code__.co_firstlineno})"


def _hooks(model: Any) -> list[str]:
    hooks = filter(None, (users_hook(model, name) for name in (PREPARE, UPDATE)))
    by_hook = {hook: convention_for(hook, state.written_for(model)) for hook in hooks}
    return [
        f"generate: {_located(hook)}, "
        + (f"called as before {spell(end_of(convention))}" if convention < CONVENTION else "in step with this release")
        for hook, convention in by_hook.items()
    ]


def _dtype(model: Any, caller: Date) -> list[str]:
    if not capabilities.loads_saved_dtype or caller.is_old or not caller.may_be_before(history.LOADS_SAVED_DTYPE):
        return []
    caveat = "" if model.dtype == torch.float32 else f"; this model is {model.dtype}"
    return [
        "dtype: from_pretrained keeps the checkpoint's, where releases before 5.0 loaded float32; "
        f"call kvcompat.install(written_for=...) before loading to get that back{caveat}"
    ]
