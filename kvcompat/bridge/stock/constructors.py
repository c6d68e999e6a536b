"""Teach a family's stock attention and layer classes how old code builds and calls them."""

import inspect
import threading
from collections.abc import Iterable
from functools import partial
from typing import Any

from kvcompat import history
from kvcompat.bridge import state
from kvcompat.bridge.detect.survey import attention_of
from kvcompat.bridge.families import Family
from kvcompat.bridge.stock import attention_forward, layer_forward
from kvcompat.dating.callers import caller_date
from kvcompat.dating.dates import Date
from kvcompat.dating.functions import accepted
from kvcompat.dating.origin import is_users_class, users_method
from kvcompat.host.compiler import is_compiling
from kvcompat.host.modules import backend_of
from kvcompat.legacy import backends
from kvcompat.legacy.attributes import Changed, revive
from kvcompat.legacy.calls import old_call
from kvcompat.patching import journal

_swapping = threading.RLock()


def install(family: Family) -> None:
    attention = family.attention_class
    for name, value in family.attributes().items():
        (journal.set if isinstance(value, Changed) else revive)(attention, name, value)
    for owner, members in family.other_attributes().items():
        for name, value in members.items():
            revive(owner, name, value)
    for name, old in family.old_methods().items():
        if not users_method(attention, name):
            journal.wrap(attention, name, lambda original, old=old: _in_old_calls(old, original))  # type: ignore[misc]
    for cls in (attention, *backends.subclasses(family.modeling, family.prefix).values()):
        if "forward" in vars(cls) and not users_method(cls, "forward"):
            journal.wrap(cls, "forward", partial(attention_forward.wrap, family, cls))
    if not users_method(attention, "__init__"):
        journal.wrap(attention, "__init__", lambda original: _attention_constructor(family, original))
    journal.wrap(attention, "__getstate__", _with_successors)
    if not users_method(family.layer_class, "forward"):
        layer_forward.install(family)
    if not users_method(family.layer_class, "__init__"):
        journal.wrap(family.layer_class, "__init__", lambda original: _layer_constructor(family, original))


def _in_old_calls(old: Any, original: Any) -> Any:
    def method(*args: Any, **kwargs: Any) -> Any:
        call = None if is_compiling() else old_call.get()
        return (old if call and call.release < history.TRANSPOSED_ATTENTION else original)(*args, **kwargs)

    return method


def _with_successors(original: Any) -> Any:
    """Some releases' attention holds `apply_rotary_pos_emb`, and pickle saves only the one that has that name now."""

    def current(value: Any) -> Any:
        return (journal.successor(value) or value) if inspect.isfunction(value) else value

    def __getstate__(self: Any) -> dict[str, Any]:
        members = {name: current(value) for name, value in original(self).items()}
        if "_hidden_kernels" in members:
            members["_hidden_kernels"] = {name: current(value) for name, value in members["_hidden_kernels"].items()}
        return members

    return __getstate__


def _with_layer_index(family: Family, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Old code passes the config alone."""
    return kwargs if family.host_takes_tuples or len(args) > 1 else {"layer_idx": None, **kwargs}


def _attention_constructor(family: Family, original: Any) -> Any:
    builds_rotary = "_init_rope" in original.__code__.co_names
    has_decoder_flag = "is_decoder" in inspect.signature(original).parameters

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        args, kwargs = family.adapt_constructor(args, kwargs)
        is_decoder = None if has_decoder_flag else kwargs.pop("is_decoder", None)
        original(self, *args, **_with_layer_index(family, args, kwargs))
        if is_decoder is not None:
            self.is_decoder = is_decoder
        rotary = self._init_rope() if not builds_rotary and users_method(self, "_init_rope") else None
        if rotary is not None:  # Falcon's returned it, where the others assigned it
            self.maybe_rotary = rotary

    return __init__


def _substitute(family: Family, config: Any) -> Any:
    """The class that old code wants layers to be built with, where the host's layer would not do so. Or None."""
    registry = getattr(family.modeling, backends.registry_name(family.prefix))
    listed = registry.get(backend_of(config)) if isinstance(registry, backends.Registry) else None
    if listed is not None and is_users_class(listed):
        return listed
    found = getattr(family.modeling, family.attention_class.__name__)
    if found is family.attention_class:
        return None
    takes_index = "layer_idx" in inspect.signature(found).parameters
    return found if family.always_had_layer_index or not takes_index else None


def _layer_constructor(family: Family, original: Any) -> Any:
    name = family.attention_class.__name__

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        kwargs = _with_layer_index(family, args, kwargs)
        config, index = args[0] if args else kwargs["config"], args[1] if len(args) > 1 else kwargs.get("layer_idx")
        with _swapping:
            custom, named = _substitute(family, config), getattr(family.modeling, name)
            if custom is None:
                original(self, *args, **kwargs)
                activate_backend(family, config, [getattr(self, family.attention_attribute)], caller_date())
                return
            # Later layers pass arguments that the old class does not take, or do not look it up at all.
            setattr(family.modeling, name, family.attention_class)
            try:
                original(self, *args, **kwargs)
            finally:
                setattr(family.modeling, name, named)
        arguments = family.attention_arguments(config, index) if custom is named else {"config": config}
        if custom is not named and not family.host_takes_tuples:
            arguments |= accepted(custom, {"layer_idx": index})
        setattr(self, family.attention_attribute, custom(**arguments))

    return __init__


def activate_backend(family: Family, config: Any, attentions: Iterable[Any], caller: Date) -> None:
    """Make stock attention an instance of its backend's restored class, where old code has changed or expects that."""
    active = backends.active_class(family.modeling, family.prefix, config)
    if active and (backends.is_patched(active) or _had_backend_classes(caller)):
        for module in attentions:
            if type(module) is family.attention_class:
                module.__class__ = active
                state.touched.add(module)


def _had_backend_classes(date: Date) -> bool:
    return date.first in history.BACKEND_CLASSES and date.last in history.BACKEND_CLASSES


def bring_up_to_date(family: Family, decoder: Any, caller: Date) -> None:
    """Give a model's modules what old code, which built or wrapped them, could not know of."""
    layers, config = family.layers(decoder), decoder.config
    activate_backend(family, config, (attention_of(family, layer) for layer in layers), caller)
    if "attention_type" in family.decoder_names:  # which the model reads off each layer
        for layer, kind in zip(layers, config.layer_types, strict=False):
            if "attention_type" not in vars(layer):
                layer.attention_type = kind
