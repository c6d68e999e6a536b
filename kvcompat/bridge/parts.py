"""Pieces that old code swaps in while keeping the stock forward. Later forwards would never call them."""

import inspect
from typing import Any

import torch

from kvcompat.bridge.families import Family
from kvcompat.legacy.attributes import KEPT, own
from kvcompat.legacy.origin import users_function, users_method
from kvcompat.legacy.rotary import RotaryEmbedding, is_altered
from kvcompat.legacy.rotary_classes import takes_seq_len

_METHOD, _BUILDER = "_prepare_decoder_attention_mask", "_prepare_4d_causal_attention_mask"
_ROTARIES = frozenset({"rotary_emb", "maybe_rotary"})
_HALVES = "_make_causal_mask", "_expand_mask"


def in_attention(family: Family, module: Any) -> str | None:
    members = vars(module)
    if members.get("layer_idx", 0) is None and not family.host_speaks_tuples:
        return "no layer_idx"
    if family.applies_causality and users_method(module, "_attn"):
        return "its own _attn"
    for name in _ROTARIES.intersection(members["_modules"]):
        if (rotary := members["_modules"][name]) is not None and _is_old_rotary(family, name, rotary):
            return f"its own {name}"
    if KEPT in members and any(isinstance(it, RotaryEmbedding) and is_altered(it) for it in members[KEPT].values()):
        return "its own rotary tables"
    return None


def _is_old_rotary(family: Family, name: str, rotary: Any) -> bool:
    if family.host_indexes_tables:
        return False
    if users_function(rotary.forward):
        return name == "maybe_rotary" or takes_seq_len(type(rotary))
    # A stock class. One that was built from numbers is ignored by layers that get their angles from the model.
    return own(rotary, "config") is None and ("position_embeddings" in family.layer_keywords or is_altered(rotary))


def in_model(family: Family, decoder: Any) -> str | None:
    if (name := _mask_part(family, decoder)) and name not in family.decoder_names:
        return f"its own {name}"
    apply = None if family.host_indexes_tables else users_method(family.modeling, "apply_rotary_pos_emb")
    positions = apply and inspect.signature(apply, follow_wrapped=False).parameters.get("position_ids")
    return "its own apply_rotary_pos_emb" if positions and positions.default is positions.empty else None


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
