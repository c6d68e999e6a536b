"""Pieces that old code swaps in while keeping the stock forward. Later forwards would never call them."""

import inspect
from typing import Any, NamedTuple

from kvcompat import history
from kvcompat.bridge import own_masks
from kvcompat.bridge.dialect import stock_release
from kvcompat.bridge.families import Family
from kvcompat.host.cache import DynamicCache
from kvcompat.host.version import has
from kvcompat.introspection.functions import parameters_of
from kvcompat.introspection.origin import users_function, users_method
from kvcompat.legacy.attributes import KEPT, own
from kvcompat.legacy.rotary import RotaryEmbedding, is_altered, is_retuned, own_frequencies
from kvcompat.legacy.rotary_classes import takes_seq_len
from kvcompat.release import Release, before

_ROTARIES = frozenset({"rotary_emb", "maybe_rotary"})


class Part(NamedTuple):
    name: str
    #: A release whose stock forward used it.
    release: Release


def _early(family: Family, name: str, written_for: Release | None) -> Part:
    """A piece of the tuple era, which the first releases with a Cache used too."""
    is_early = written_for is not None and written_for < family.milestones.cache_position
    return Part(name, written_for if written_for and is_early else stock_release(family, None))


def in_attention(family: Family, module: Any, written_for: Release | None) -> Part | None:
    members = vars(module)
    if members.get("layer_idx", 0) is None and not family.host_speaks_tuples:
        return Part("no layer_idx", stock_release(family, written_for))
    if family.applies_causality and users_method(module, "_attn"):
        return _early(family, "its own _attn", written_for)
    for name in _ROTARIES.intersection(members["_modules"]):
        if (rotary := members["_modules"][name]) is not None and (part := _rotary(family, name, rotary, written_for)):
            return part
    for rotary in members[KEPT].values() if KEPT in members else ():
        if isinstance(rotary, RotaryEmbedding) and is_altered(rotary):
            return _early(family, "its own rotary tables", written_for)
        if isinstance(rotary, RotaryEmbedding) and own_frequencies(rotary) is not None:
            return _by_rows(family, "its own rotary frequencies", written_for)
    return None


def _by_rows(family: Family, name: str, written_for: Release | None) -> Part | None:
    """For the releases in which attention asked its own rotary module, by position."""
    first = family.milestones
    if first.rotates_rows == first.angles or (written_for is not None and written_for >= first.angles):
        return None
    return Part(name, written_for or before(first.angles))


def _rotary(family: Family, name: str, rotary: Any, written_for: Release | None) -> Part | None:
    if family.host_indexes_tables:
        return None
    described, is_ignored = f"its own {name}", "position_embeddings" in family.layer_keywords
    if isinstance(rotary, RotaryEmbedding):  # from `_init_rope`
        return _by_rows(family, described, written_for) or _early(family, described, written_for)
    if users_function(rotary.forward):
        if name == "maybe_rotary" or takes_seq_len(type(rotary)):
            return _early(family, described, written_for)
        return _by_rows(family, described, written_for) if is_ignored else None
    # A stock class. One that was built from numbers is ignored by layers that get their angles from the model.
    if own(rotary, "config") is None and (is_ignored or is_altered(rotary)):
        return _early(family, described, written_for)
    return _by_rows(family, "its own rotary frequencies", written_for) if is_ignored and is_retuned(rotary) else None


def in_model(family: Family, decoder: Any, written_for: Release | None) -> Part | None:
    if (name := own_masks.early_builder(family, decoder)) and name not in family.decoder_names:
        return _early(family, f"its own {name}", written_for)
    if (
        own_masks.LATER_METHOD not in family.decoder_names
        and not family.host_speaks_tuples
        and users_method(decoder, own_masks.LATER_METHOD)
    ):
        first = family.milestones
        had_it = written_for is not None and first.cache_position <= written_for < first.bare_layer
        return Part(f"its own {own_masks.LATER_METHOD}", written_for if written_for and had_it else first.no_present)
    if (
        has(history.NO_CACHE_KWARGS)
        and (update := users_method(DynamicCache, "update"))
        and "cache_kwargs" in parameters_of(update)
    ):
        is_said = written_for is not None and family.milestones.takes_cache <= written_for < history.NO_CACHE_POSITION
        latest = max(before(family.milestones.no_present), family.milestones.takes_cache)
        return Part("its own DynamicCache.update", written_for if written_for and is_said else latest)
    apply = None if family.host_indexes_tables else users_method(family.modeling, "apply_rotary_pos_emb")
    positions = apply and inspect.signature(apply, follow_wrapped=False).parameters.get("position_ids")
    is_old = positions and positions.default is positions.empty
    return _early(family, "its own apply_rotary_pos_emb", written_for) if is_old else None
