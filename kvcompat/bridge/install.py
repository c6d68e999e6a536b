"""What `install` changes in the model families."""

from functools import partial
from typing import Any

from kvcompat.bridge import decoder, head
from kvcompat.bridge.detect.survey import users_forwards
from kvcompat.bridge.families import FAMILIES, Family
from kvcompat.bridge.run import eviction
from kvcompat.bridge.stock import buffers, constructors
from kvcompat.dating.origin import users_method
from kvcompat.legacy import backends, config, mask_builders, rotary_classes
from kvcompat.patching import journal


def install() -> None:
    for family in FAMILIES:
        _install_in(family)
    eviction.install()


def _install_in(family: Family) -> None:
    modeling = family.modeling
    for name, value in family.names().items():
        if not users_method(modeling, name):  # a release may have the name and no longer the behaviour
            journal.set(modeling, name, value)
    mask_builders.install(modeling, family.decoder_class, family.mask_builders)
    config.install(getattr(modeling, f"{family.prefix}Config"), family.config_attributes())
    if family.rotary:
        rotary_classes.install(modeling, family.prefix, family.stock_class("RotaryEmbedding"), family.rotary)
    constructors.install(family)
    backends.install(modeling, family.prefix, family.attention_class)
    buffers.install(family.layer_class, family.attention_attribute, partial(_is_users, family))
    family.install()
    decoder.install(family)
    if not users_method(family.head_class, "forward"):
        journal.wrap(family.head_class, "forward", partial(head.wrap, family))


def _is_users(family: Family, attention: Any) -> bool:
    return not isinstance(attention, family.attention_class) or any(users_forwards(family, [attention]))
