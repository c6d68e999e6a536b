"""Pieces that old code swaps in while keeping the stock forward. Later forwards would never call them."""

import inspect
from typing import Any, NamedTuple

import torch

from kvcompat import history
from kvcompat.bridge.dialect import stock_release
from kvcompat.bridge.families.base import Family
from kvcompat.host.cache import DynamicCache
from kvcompat.host.version import has
from kvcompat.introspection.functions import parameters_of, takes_any_keyword
from kvcompat.introspection.origin import users_function, users_method
from kvcompat.legacy.attributes import KEPT, own
from kvcompat.legacy.rotary import RotaryEmbedding, is_altered
from kvcompat.legacy.rotary_classes import takes_seq_len
from kvcompat.release import Release, before

_METHOD, _BUILDER = "_prepare_decoder_attention_mask", "_prepare_4d_causal_attention_mask"
_LATER_METHOD, _LATER_BUILDER = "_update_causal_mask", "create_causal_mask"
_ROTARIES = frozenset({"rotary_emb", "maybe_rotary"})
_HALVES = "_make_causal_mask", "_expand_mask"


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
        if isinstance(rotary, RotaryEmbedding) and own(rotary, "inv_freq") is not None:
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
    return None


def in_model(family: Family, decoder: Any, written_for: Release | None) -> Part | None:
    if (name := _mask_part(family, decoder)) and name not in family.decoder_names:
        return _early(family, f"its own {name}", written_for)
    if (
        _LATER_METHOD not in family.decoder_names
        and not family.host_speaks_tuples
        and users_method(decoder, _LATER_METHOD)
    ):
        first = family.milestones
        had_it = written_for is not None and first.cache_position <= written_for < first.bare_layer
        return Part(f"its own {_LATER_METHOD}", written_for if written_for and had_it else first.no_present)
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


def _mask_part(family: Family, decoder: Any) -> str | None:
    if users_method(decoder, _METHOD):
        return _METHOD
    names = (_BUILDER, *(_HALVES if family.hidden_by_keyword else ()))
    return next((name for name in names if users_method(family.modeling, name)), None)


def own_mask(
    family: Family, decoder: Any, padding: torch.Tensor, hidden: torch.Tensor, stored: int, window: int | None
) -> tuple[Any] | None:
    """What the user's mask builder gives, in a tuple since that may be None. None if there is no such builder."""
    name, modeling, shape = _mask_part(family, decoder), family.modeling, hidden.shape[:2]
    if name is None:
        return None
    if name in _HALVES:
        mask = modeling._expand_mask(padding, hidden.dtype, tgt_len=shape[1])
        if shape[1] > 1:
            mask = mask + modeling._make_causal_mask(
                shape, hidden.dtype, device=hidden.device, past_key_values_length=stored
            )
        return (mask,)
    build = getattr(decoder if name == _METHOD else modeling, name)
    extra = {"sliding_window": window} if "sliding_window" in inspect.signature(build).parameters else {}
    return (build(padding, shape, hidden, stored, **extra),)


def own_later_mask(family: Family, decoder: Any, known: dict[str, Any]) -> tuple[Any] | None:
    """`own_mask` for the builders that look at a Cache. `known` has the arguments under all of their names."""
    if users_method(decoder, _LATER_METHOD):
        build = getattr(decoder, _LATER_METHOD)
        usual = ["attention_mask", "input_tensor", "cache_position", "past_key_values", "output_attentions"]
        found = inspect.signature(build).parameters.values()
        names = [
            it.name
            for it in found
            if it.kind is it.POSITIONAL_OR_KEYWORD and (it.name in known or it.default is it.empty)
        ]
        rest = usual[len(names) :] if any(it.kind is it.VAR_POSITIONAL for it in found) else []
        return (build(*(known[name if name in known else usual[index]] for index, name in enumerate(names + rest))),)
    if users_method(family.modeling, _LATER_BUILDER):
        build = getattr(family.modeling, _LATER_BUILDER)
        names = [name for name in inspect.signature(build).parameters if name in known]
        if takes_any_keyword(build):
            names += [name for name in known if name in family.mask_keywords]
        return (build(**{name: known[name] for name in names}),)
    return None
