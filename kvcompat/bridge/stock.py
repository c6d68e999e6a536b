"""Teach a family's stock attention and layer classes how old code builds and calls them."""

import inspect
import threading
from typing import Any

from kvcompat.bridge.families import Family
from kvcompat.bridge.step import takeover
from kvcompat.host.cache import Cache
from kvcompat.host.compiler import is_compiling
from kvcompat.legacy import backends
from kvcompat.legacy.attributes import Changed
from kvcompat.legacy.caller import old_call
from kvcompat.legacy.journal import journal
from kvcompat.legacy.origin import users_method

_swapping = threading.RLock()


def restore(family: Family) -> None:
    attention = family.attention_class
    for name, value in family.attributes().items():
        (journal.set if isinstance(value, Changed) else journal.add)(attention, name, value)
    for name, old in family.old_methods().items():
        if not users_method(attention, name):
            journal.wrap(attention, name, lambda original, old=old: _in_old_calls(old, original))  # type: ignore[misc]
    for cls in (attention, *backends.subclasses(family.modeling, family.prefix).values()):
        if "forward" in vars(cls) and not users_method(cls, "forward"):
            journal.wrap(cls, "forward", lambda original, cls=cls: _forward(family, cls, original))  # type: ignore[misc]
    if not users_method(attention, "__init__"):
        journal.wrap(attention, "__init__", lambda original: _attention_constructor(family, original))
    if not users_method(family.layer_class, "__init__"):
        journal.wrap(family.layer_class, "__init__", lambda original: _layer_constructor(family, original))


def _in_old_calls(old: Any, original: Any) -> Any:
    def method(*args: Any, **kwargs: Any) -> Any:
        return (original if is_compiling() or old_call.get() is None else old)(*args, **kwargs)

    return method


def _forward(family: Family, cls: type, original: Any) -> Any:
    def old(self: Any, *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(value, Cache) for value in (*args, *kwargs.values())):
            return original(self, *args, **kwargs)
        if cls is not family.attention_class and users_method(family.attention_class, "forward"):
            return family.attention_class.forward(self, *args, **kwargs)  # written before there were subclasses
        return family.forward(self, *args, **kwargs)

    def forward(*args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return original(*args, **kwargs)
        return (takeover.get() or (original if old_call.get() is None else old))(*args, **kwargs)

    return forward


def _with_layer_index(family: Family, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Old code passes the config alone."""
    return kwargs if family.host_speaks_tuples or len(args) > 1 else {"layer_idx": None, **kwargs}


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


def substitute(family: Family) -> Any:
    """The class that old code has put under the stock attention's name, or None."""
    found = getattr(family.modeling, family.attention_class.__name__)
    if found is family.attention_class:
        return None
    takes_index = "layer_idx" in inspect.signature(found).parameters
    return found if family.always_had_layer_index or not takes_index else None


def _layer_constructor(family: Family, original: Any) -> Any:
    name = family.attention_class.__name__

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        kwargs = _with_layer_index(family, args, kwargs)
        with _swapping:
            custom = substitute(family)
            if custom is None:
                original(self, *args, **kwargs)
                return
            # Later layers pass arguments that the old class does not take, or do not look it up at all.
            setattr(family.modeling, name, family.attention_class)
            try:
                original(self, *args, **kwargs)
            finally:
                setattr(family.modeling, name, custom)
        config, index = args[0] if args else kwargs["config"], args[1] if len(args) > 1 else kwargs.get("layer_idx")
        setattr(self, family.attention_attribute, custom(**family.attention_arguments(config, index)))

    return __init__
