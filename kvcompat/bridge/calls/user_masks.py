"""Calling the mask builders that the user has put in the place of stock ones."""

import inspect
from typing import Any

import torch

from kvcompat.bridge.families import Family
from kvcompat.dating.functions import takes_any_keyword
from kvcompat.dating.origin import users_method

_METHOD, _BUILDER = "_prepare_decoder_attention_mask", "_prepare_4d_causal_attention_mask"
LATER_METHOD, _LATER_BUILDER = "_update_causal_mask", "create_causal_mask"
_HALVES = "_make_causal_mask", "_expand_mask"


def early_builder(family: Family, decoder: Any) -> str | None:
    if users_method(decoder, _METHOD):
        return _METHOD
    names = (_BUILDER, *(_HALVES if family.hidden_by_keyword else ()))
    return next((name for name in names if users_method(family.modeling, name)), None)


def early(
    family: Family, decoder: Any, padding: torch.Tensor, hidden: torch.Tensor, stored: int, window: int | None
) -> tuple[Any] | None:
    """What the user's mask builder gives, in a tuple since that may be None. None if there is no such builder."""
    name, modeling, shape = early_builder(family, decoder), family.modeling, hidden.shape[:2]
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


def later(family: Family, decoder: Any, known: dict[str, Any]) -> tuple[Any] | None:
    """`early` for the builders that look at a Cache. `known` has the arguments under all of their names."""
    if users_method(decoder, LATER_METHOD):
        build = getattr(decoder, LATER_METHOD)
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
