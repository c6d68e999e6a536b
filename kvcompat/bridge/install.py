"""What `install` changes in the model families."""

from functools import partial
from typing import Any

from kvcompat.bridge import decoder, head
from kvcompat.bridge.detect.survey import users_forwards
from kvcompat.bridge.families import Family, for_each_family
from kvcompat.bridge.run import eviction, other_decoders
from kvcompat.bridge.stock import buffers, constructors, rotaries
from kvcompat.dating.origin import users_method
from kvcompat.legacy import backends, config, mask_builders, rotary_classes
from kvcompat.patching import journal


def install() -> None:
    for_each_family(_install_in)
    eviction.install()
    other_decoders.install()


def _install_in(family: Family) -> None:
    modeling = family.modeling
    for name, value in family.names().items():
        if not users_method(modeling, name):  # a release may have the name and no longer the behaviour
            journal.set(modeling, name, value)
    mask_builders.install(family)
    config.install(family.decoder_class.config_class, family.config_attributes())
    if family.has_rotary or family.rotary:
        rotary_classes.install(family, family.rotary)
    constructors.install(family)
    rotaries.install(family)
    backends.install(family)
    buffers.install(family, partial(_is_users, family))
    family.install()
    decoder.install(family)
    if family.head_class and not users_method(family.head_class, "forward"):
        journal.wrap(family.head_class, "forward", partial(head.wrap, family))


def _is_users(family: Family, attention: Any) -> bool:
    return not isinstance(attention, family.attention_class) or any(users_forwards(family, [attention]))
