"""Calling the mask builders that the user has put in the place of stock ones."""

import inspect
from typing import Any

import torch

from kvcompat.bridge.run.step import Step
from kvcompat.dating.functions import takes_any_keyword

_HALVES = "_make_causal_mask", "_expand_mask"
_EARLY = (
    "._prepare_decoder_attention_mask",
    "_prepare_4d_causal_attention_mask",
    "_prepare_4d_causal_attention_mask_for_sdpa",
)
_METHOD = "._update_causal_mask"
_BY_COLUMNS = "_prepare_4d_causal_attention_mask_with_cache_position"
_FULL, _SLIDING = "create_causal_mask", "create_sliding_window_causal_mask"
#: A method of the decoder starts with a dot.
BUILDERS = frozenset({*_HALVES, *_EARLY, _METHOD, _BY_COLUMNS, f".{_BY_COLUMNS}", _FULL, _SLIDING})


def _first_replaced(step: Step, *names: str) -> Any:
    name = next((name for name in names if name in step.mask_builders), None)
    return name and getattr(step.decoder if name[0] == "." else step.family.modeling, name.lstrip("."))


def early(
    step: Step, padding: torch.Tensor, hidden: torch.Tensor, stored: int, window: int | None
) -> tuple[Any] | None:
    """What the user's mask builder gives, in a tuple since that may be None. None if there is no such builder."""
    modeling, shape = step.family.modeling, hidden.shape[:2]
    if build := _first_replaced(step, *_EARLY):
        extra = {"sliding_window": window} if "sliding_window" in inspect.signature(build).parameters else {}
        return (build(padding, shape, hidden, stored, **extra),)
    if not (step.family.hidden_by_keyword and _first_replaced(step, *_HALVES)):
        return None
    mask = modeling._expand_mask(padding, hidden.dtype, tgt_len=shape[1])
    if shape[1] > 1:
        mask = mask + modeling._make_causal_mask(
            shape, hidden.dtype, device=hidden.device, past_key_values_length=stored
        )
    return (mask,)


def later(step: Step, known: dict[str, Any], window: int | None) -> tuple[Any] | None:
    """`early` for the builders that look at a Cache. `known` has the arguments under all of their names."""
    if build := _first_replaced(step, _METHOD):
        usual = ["attention_mask", "input_tensor", "cache_position", "past_key_values", "output_attentions"]
        found = inspect.signature(build).parameters.values()
        names = [
            it.name
            for it in found
            if it.kind is it.POSITIONAL_OR_KEYWORD and (it.name in known or it.default is it.empty)
        ]
        rest = usual[len(names) :] if any(it.kind is it.VAR_POSITIONAL for it in found) else []
        return (build(*(known[name if name in known else usual[index]] for index, name in enumerate(names + rest))),)
    if build := _first_replaced(step, _BY_COLUMNS, f".{_BY_COLUMNS}", _SLIDING if window else _FULL):
        names = [name for name in inspect.signature(build).parameters if name in known]
        if takes_any_keyword(build) and step.mask_builders & {_FULL, _SLIDING}:
            names += [name for name in known if name in step.family.mask_keywords]
        return (build(**{name: known[name] for name in names}),)
    return None
