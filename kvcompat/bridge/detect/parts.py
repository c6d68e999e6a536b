"""Pieces that old code swaps in while keeping the stock forward. Later forwards would never call them."""

import inspect
from typing import Any, NamedTuple

from kvcompat import history
from kvcompat.bridge.calls import user_masks
from kvcompat.bridge.detect.convention import stock_release
from kvcompat.bridge.families import Family
from kvcompat.dating.dates import Date
from kvcompat.dating.functions import parameters_of
from kvcompat.dating.origin import users_function, users_method
from kvcompat.dating.register import date_of_function
from kvcompat.history.releases import Release, before
from kvcompat.host import capabilities
from kvcompat.host.cache import DynamicCache
from kvcompat.host.modules import KEPT, member_of
from kvcompat.host.rope import takes_seq_len
from kvcompat.legacy.rotary import RotaryEmbedding, is_retuned, own_frequencies
from kvcompat.ops.rotary import is_altered

_ROTARIES = frozenset({"rotary_emb", "maybe_rotary"})


class Part(NamedTuple):
    name: str
    #: A release whose stock forward used it.
    release: Release


def _early(family: Family, name: str, date: Date) -> Part:
    """A piece of the tuple convention, which the first releases with a Cache used too."""
    is_early = date.is_before(family.milestones.cache_position) and date.first >= family.milestones.takes_cache
    return Part(name, date.last if is_early else stock_release(family, date))


def in_attention(family: Family, module: Any, date: Date) -> Part | None:
    members = vars(module)
    if members.get("layer_idx", 0) is None and not family.host_takes_tuples:
        return Part("no layer_idx", stock_release(family, date))
    if family.applies_causality and users_method(module, "_attn"):
        return _early(family, "its own _attn", date)
    for name in _ROTARIES.intersection(members["_modules"]):
        if (rotary := members["_modules"][name]) is not None and (part := _rotary(family, name, rotary, date)):
            return part
    for rotary in members[KEPT].values() if KEPT in members else ():
        if isinstance(rotary, RotaryEmbedding) and is_altered(rotary):
            return _early(family, "its own rotary tables", date)
        if isinstance(rotary, RotaryEmbedding) and own_frequencies(rotary) is not None:
            return _by_rows(family, "its own rotary frequencies", date)
    return None


def _by_rows(family: Family, name: str, date: Date) -> Part | None:
    """For the releases in which attention asked its own rotary module, by position."""
    first = family.milestones
    if first.rotates_rows == first.angles or not date.may_be_before(first.angles):
        return None
    return Part(name, date.clamp(before(first.angles)))


def _rotary(family: Family, name: str, rotary: Any, date: Date) -> Part | None:
    if family.host_indexes_tables:
        return None
    described, is_ignored = f"its own {name}", "position_embeddings" in family.layer_keywords
    if isinstance(rotary, RotaryEmbedding):  # from `_init_rope`
        return _by_rows(family, described, date) or _early(family, described, date)
    if forward := users_function(rotary.forward):
        own_date = date_of_function(forward)
        date = own_date if own_date.is_old or not date.is_old else date
        if name == "maybe_rotary" or takes_seq_len(type(rotary)):
            return _early(family, described, date)
        return _by_rows(family, described, date) if is_ignored else None
    # A stock class. One that was built from numbers is ignored by layers that get their angles from the model.
    if member_of(rotary, "config") is None and (is_ignored or is_altered(rotary)):
        return _early(family, described, date)
    return _by_rows(family, "its own rotary frequencies", date) if is_ignored and is_retuned(rotary) else None


def in_model(family: Family, decoder: Any, date: Date) -> Part | None:
    release = date.release
    if (name := user_masks.early_builder(family, decoder)) and name not in family.decoder_names:
        return _early(family, f"its own {name}", date)
    if (
        user_masks.LATER_METHOD not in family.decoder_names
        and not family.host_takes_tuples
        and users_method(decoder, user_masks.LATER_METHOD)
    ):
        first = family.milestones
        had_it = release is not None and first.cache_position <= release < first.bare_layer
        return Part(f"its own {user_masks.LATER_METHOD}", release if release and had_it else first.no_present)
    if (
        capabilities.omits_cache_kwargs
        and (update := users_method(DynamicCache, "update"))
        and "cache_kwargs" in parameters_of(update)
    ):
        is_said = release is not None and family.milestones.takes_cache <= release < history.NO_CACHE_POSITION
        latest = max(before(family.milestones.no_present), family.milestones.takes_cache)
        return Part("its own DynamicCache.update", release if release and is_said else latest)
    apply = None if family.host_indexes_tables else users_method(family.modeling, "apply_rotary_pos_emb")
    positions = apply and inspect.signature(apply, follow_wrapped=False).parameters.get("position_ids")
    is_old = positions and positions.default is positions.empty
    return _early(family, "its own apply_rotary_pos_emb", date) if is_old else None
