"""Pieces of stock attention that old code has swapped for ones with an old convention, which dates the model."""

import inspect
from typing import Any, NamedTuple

from kvcompat import history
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
    is_early = (
        date.is_before(max(family.milestones.cache_position, family.milestones.rotates_rows))
        and date.first >= family.milestones.takes_cache
    )
    return Part(name, date.last if is_early else stock_release(family, date))


def in_attention(family: Family, module: Any, date: Date, place: int | None = None) -> Part | None:
    """`place` is that of its layer, by which tuple attention was given its slot."""
    members = vars(module)
    if "layer_idx" in members and not family.host_takes_tuples:
        is_moved = place not in (None, members["layer_idx"]) and date.is_before(family.milestones.takes_cache)
        if members["layer_idx"] is None or is_moved:
            return Part("no layer_idx" if members["layer_idx"] is None else "a new place", stock_release(family, date))
    for name in _ROTARIES.intersection(members["_modules"]):
        if (rotary := members["_modules"][name]) is not None and (part := _rotary(family, name, rotary, date)):
            return part
    for name, rotary in members[KEPT].items() if KEPT in members else ():
        if "otary" not in name:
            continue
        if is_altered(rotary) or (users_function(rotary.forward) and takes_seq_len(type(rotary))):
            return _early(family, "its own rotary tables", date)
        if own_frequencies(rotary) is not None if isinstance(rotary, RotaryEmbedding) else is_retuned(rotary):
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
    if is_altered(rotary) or (is_ignored and member_of(rotary, "config") is None):
        return _early(family, described, date)
    return _by_rows(family, "its own rotary frequencies", date) if is_ignored and is_retuned(rotary) else None


def in_model(family: Family, date: Date) -> Part | None:
    release = date.release
    if (
        capabilities.omits_cache_kwargs
        and (update := users_method(DynamicCache, "update"))
        and "cache_kwargs" in parameters_of(update)
    ):
        is_said = release is not None and family.milestones.takes_cache <= release < history.NO_CACHE_POSITION
        latest = max(before(family.milestones.no_present), family.milestones.takes_cache)
        return Part("its own DynamicCache.update", release if release and is_said else latest)
    apply = (
        None
        if family.host_indexes_tables or not family.has_rotary
        else users_method(family.modeling, "apply_rotary_pos_emb")
    )
    positions = apply and inspect.signature(apply, follow_wrapped=False).parameters.get("position_ids")
    is_old = positions and positions.default is positions.empty
    return _early(family, "its own apply_rotary_pos_emb", date) if is_old else None
