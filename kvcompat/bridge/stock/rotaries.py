"""The rotary module that each attention once had, where old code has changed its class or the model's own one."""

import inspect
from functools import partial
from typing import Any

from kvcompat.bridge.context import hosting
from kvcompat.bridge.families import Family
from kvcompat.bridge.links import Link
from kvcompat.dating.functions import accepted, parameters_of
from kvcompat.dating.origin import is_users_class, users_function, users_method
from kvcompat.errors import CompatError
from kvcompat.host.compiler import is_compiling
from kvcompat.host.modules import kept, member_of, with_globals
from kvcompat.host.rope import takes_seq_len
from kvcompat.legacy.calls import old_call
from kvcompat.legacy.placement import noting_moves
from kvcompat.legacy.rotary import RotaryEmbedding, is_retuned
from kvcompat.legacy.rotary_classes import class_name
from kvcompat.ops.rotary import Rope, is_altered
from kvcompat.patching import journal


class RotaryLink(Link):
    """On the model's rotary module, if that now gives tables. Only attention asks for those."""

    attribute = "_call_impl"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        is_models = not is_compiling() and hosting.get() and old_call.get() is None
        return None if is_models and takes_seq_len(type(self.module)) else self.target(*args, **kwargs)


def install(family: Family) -> None:
    def constructor(original: Any) -> Any:
        return lambda self, *args, **kwargs: with_users_class(family, original)(self, *args, **kwargs)

    if family.has_rotary and not users_method(family.decoder_class, "__init__"):
        journal.wrap(family.decoder_class, "__init__", constructor)
    if family.has_rotary:
        journal.wrap(family.attention_class, "_apply", noting_moves)


def _is_old(cls: Any) -> bool:
    """Whether it is built by the user's code, which takes numbers and no config."""
    constructor = users_function(inspect.getattr_static(cls, "__init__") if isinstance(cls, type) else cls)
    return (
        constructor is not None and "config" not in parameters_of(constructor) and len(parameters_of(constructor)) > 1
    )


def runs_users_code(family: Family) -> bool:
    classes = (vars(family.modeling).get(class_name(family, kind)) for kind in ("default", "linear", "dynamic"))
    return family.has_rotary and any(cls and (_is_old(cls) or is_users_class(cls)) for cls in classes)


def with_users_class(family: Family, constructor: Any) -> Any:
    """A stock constructor that does not hand a config to such a class."""
    name = family.facts.get("rotary", "")
    if not (family.has_rotary and _is_old(users := getattr(family.modeling, name))):
        return constructor
    return with_globals(constructor, **{name: partial(_build, users)})


def _build(users: Any, *args: Any, **kwargs: Any) -> Any:
    config = kwargs.get("config", next(iter(args), None))
    return RotaryEmbedding.from_config(config) if hasattr(config, "model_type") else users(*args, **kwargs)


def give_users(family: Family, attention: Any) -> None:
    """Build one for a new attention module, as old releases did."""
    if not runs_users_code(family) or (family.host_indexes_tables and member_of(attention, "rotary_emb")):
        return
    rope = Rope.from_config(attention.config)
    cls = getattr(family.modeling, class_name(family, rope.kind))
    if not _is_old(cls):
        return
    if rope.config is not None:
        raise CompatError(
            f"{cls.__qualname__} is built from a base alone, so it would ignore this model's {rope.kind!r} RoPE "
            "scaling. The release that it was written for refused such a config too. Use a model without that scaling."
        )
    settings = {"max_position_embeddings": rope.max_positions, "base": rope.base}
    scaling = {} if rope.kind == "default" else accepted(cls, {"scaling_factor": rope.factor})
    attention.rotary_emb = cls(rope.dim, **settings, **scaling)


def share_changed(family: Family, decoder: Any, attentions: list[Any]) -> None:
    """Code that walks a model for its rotary modules now finds only one. What it does to that is meant for all."""
    rotary = decoder._modules.get("rotary_emb")
    if rotary is None or not family.has_rotary:
        return
    is_replaced = users_function(rotary.forward) is not None
    if is_replaced or rotary._forward_hooks or rotary._forward_pre_hooks or is_altered(rotary) or is_retuned(rotary):
        for attention in () if "attention.rotary_emb" in family.facts else attentions:
            if isinstance(attention, family.attention_class) or is_users_class(type(attention)):
                kept(attention)["rotary_emb"] = rotary
    if is_replaced and takes_seq_len(type(rotary)):
        RotaryLink.attach(rotary)
