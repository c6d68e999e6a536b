"""Teach a family's stock attention and layer classes how old code builds and calls them."""

import inspect
from collections.abc import Iterable
from functools import partial
from typing import Any

from kvcompat import history
from kvcompat.bridge import state
from kvcompat.bridge.detect.survey import attention_of
from kvcompat.bridge.families import Family
from kvcompat.bridge.stock import attention_forward, layer_forward, rotaries
from kvcompat.dating.callers import caller_date
from kvcompat.dating.dates import Date
from kvcompat.dating.functions import accepted, named, parameter_names
from kvcompat.dating.origin import is_users_class, users_method
from kvcompat.host.compiler import is_compiling
from kvcompat.host.modules import backend_of, with_globals
from kvcompat.legacy import backends
from kvcompat.legacy.attributes import Changed, revive
from kvcompat.legacy.calls import old_call
from kvcompat.patching import journal


def install(family: Family) -> None:
    attention = family.attention_class
    for owner, members in {attention: family.attributes(), **family.other_attributes()}.items():
        for name, value in members.items():
            (journal.set if isinstance(value, Changed) else revive)(owner, name, value)
    for name, old in family.old_methods().items():
        if not users_method(attention, name):
            journal.wrap(attention, name, partial(_in_old_calls, family, old))
    for cls in (attention, *backends.subclasses(family).values()):
        if "forward" in vars(cls) and not users_method(cls, "forward"):
            journal.wrap(cls, "forward", partial(attention_forward.wrap, family, cls))
    if not users_method(attention, "__init__"):
        journal.wrap(attention, "__init__", lambda original: _attention_constructor(family, original))
    journal.wrap(attention, "__getstate__", _with_successors)
    layer_forward.install(family, family.layer_class)
    if not users_method(family.layer_class, "__init__"):
        journal.wrap(family.layer_class, "__init__", lambda original: _layer_constructor(family, original))


def _in_old_calls(family: Family, old: Any, original: Any) -> Any:
    def method(*args: Any, **kwargs: Any) -> Any:
        call = None if is_compiling() else old_call.get()
        return (old if call and call.release < family.methods_changed else original)(*args, **kwargs)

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


def _with_index(family: Family, role: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Old code passes the config alone."""
    missing = family.facts.get(f"{role}:needs", "").split(",")[len(args) :]
    return {"layer_idx": None, **kwargs} if "layer_idx" in missing else kwargs


def _attention_constructor(family: Family, original: Any) -> Any:
    builds_rotary = "_init_rope" in inspect.unwrap(original).__code__.co_names
    has_decoder_flag = "is_decoder" in inspect.signature(original).parameters

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        args, kwargs = family.adapt_constructor(args, kwargs)
        is_decoder = None if has_decoder_flag else kwargs.pop("is_decoder", None)
        rotaries.with_users_class(family, original)(self, *args, **_with_index(family, "attention", args, kwargs))
        rotaries.give_users(family, self)
        if is_decoder is not None:
            self.is_decoder = is_decoder
        rotary = self._init_rope() if not builds_rotary and users_method(self, "_init_rope") else None
        if rotary is not None:  # Falcon's returned it, where the others assigned it
            self.maybe_rotary = rotary

    return __init__


def _substitute(family: Family, config: Any) -> Any:
    """The class that old code wants layers to be built with, where the host's layer would not do so. Or None."""
    registry = backends.registry(family)
    listed = registry.get(backend_of(config)) if isinstance(registry, backends.Registry) else None
    if listed is not None and is_users_class(listed):
        return listed
    found = getattr(family.modeling, family.attention_class.__name__)
    if found is family.attention_class:
        return None
    takes_index = "layer_idx" in inspect.signature(found).parameters
    return found if "layer_idx" in family.attention_arguments(config, 0) or not takes_index else None


def _layer_constructor(family: Family, original: Any) -> Any:
    name, names = family.attention_class.__name__, parameter_names(original)

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        kwargs = _with_index(family, "layer", args, kwargs)
        given = named(names, args, kwargs)
        config, index = next(iter(args), kwargs.get("config")), given.get("layer_idx")
        custom = _substitute(family, config) if len(family.attention_path) == 1 else None
        if custom is None:
            original(self, *args, **kwargs)
            activate_backend(family, config, [family.held_attention(self)], caller_date())
            return
        # Later layers pass arguments that the old class does not take, or do not look it up at all.
        with_globals(original, **{name: family.attention_class})(self, *args, **kwargs)
        if not isinstance(family.held_attention(self), family.attention_class):
            return
        is_named = custom is getattr(family.modeling, name)
        arguments = family.attention_arguments(config, index) if is_named else {"config": config}
        if not is_named and not family.host_takes_tuples:
            arguments |= accepted(custom, {"layer_idx": index})
        setattr(self, family.attention_path[0], custom(**arguments))

    return __init__


def activate_backend(family: Family, config: Any, attentions: Iterable[Any], caller: Date) -> None:
    """Make stock attention an instance of its backend's restored class, where old code has changed or expects that."""
    active = backends.active_class(family, config)
    if active and (backends.is_patched(active) or _had_backend_classes(family, caller)):
        for module in attentions:
            if type(module) is family.attention_class:
                module.__class__ = active
                state.touched.add(module)


def _had_backend_classes(family: Family, date: Date) -> bool:
    ends = (family.past.at(release) for release in (date.first, date.last))
    return date.first >= history.BACKEND_CLASSES.first and all(any("class:" in key for key in it) for it in ends)


def bring_up_to_date(family: Family, decoder: Any, caller: Date) -> None:
    """Give a model's modules what old code, which built or wrapped them, could not know of."""
    layers, config = family.layers(decoder), decoder.config
    attentions = [attention_of(family, layer) for layer in layers]
    activate_backend(family, config, attentions, caller)
    for cls in set(map(type, layers)) if family.shares_cache else ():
        if cls.__module__ == family.modeling.__name__:
            layer_forward.install(family, cls)
    rotaries.share_changed(family, decoder, attentions)
    if "attention_type" in family.decoder_names:  # which the model reads off each layer
        for layer, kind in zip(layers, config.layer_types, strict=False):
            if "attention_type" not in vars(layer):
                layer.attention_type = kind
