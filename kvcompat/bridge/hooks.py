"""What `install` changes in the model families."""

from functools import partial
from typing import Any

from kvcompat.bridge import decoder, head, stock
from kvcompat.bridge.families import FAMILIES
from kvcompat.bridge.families.base import Family
from kvcompat.bridge.survey import users_forwards
from kvcompat.legacy import backends, cache, config, loading, mask_builders, rotary_classes
from kvcompat.legacy.caller import is_library
from kvcompat.legacy.journal import journal
from kvcompat.legacy.origin import users_method


def apply() -> None:
    cache.restore()
    mask_builders.restore_shared()
    for family in FAMILIES:
        _apply_to(family)
    loading.keep_computed_buffers(_may_build_old_modules)


def _apply_to(family: Family) -> None:
    modeling = family.modeling
    for name, value in family.names().items():
        if not users_method(modeling, name):  # a release may have the name and no longer the behaviour
            journal.set(modeling, name, value)
    mask_builders.restore(modeling, family.decoder_class)
    config.restore(getattr(modeling, f"{family.prefix}Config"), family.config_attributes())
    if family.rotary:
        rotary_classes.restore(modeling, family.prefix, family.stock_class("RotaryEmbedding"), family.rotary)
    stock.restore(family)
    backends.restore(modeling, family.prefix, family.attention_class)
    loading.tolerate_derived_buffers(family.layer_class, family.attention_attribute, partial(_is_users, family))
    family.restore()
    decoder.restore(family)
    if not users_method(family.head_class, "forward"):
        journal.wrap(family.head_class, "forward", partial(head.wrap, family))


def _is_users(family: Family, attention: Any) -> bool:
    return not isinstance(attention, family.attention_class) or any(users_forwards(family, [attention]))


def _may_build_old_modules(model_class: type) -> bool:
    """Whether this is a model of a known family whose construction runs the user's code."""
    for family in FAMILIES:
        if issubclass(model_class, family.stock_class("PreTrainedModel")):
            built = model_class, getattr(family.modeling, family.attention_class.__name__)
            constructors = model_class, family.decoder_class, family.layer_class, family.attention_class
            return any(not is_library(cls.__module__) for cls in built) or any(
                users_method(cls, "__init__") for cls in constructors
            )
    return False
