"""The attributes that a family's modules have lost, as its history lists them."""

import ast
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from kvcompat.history.families import Facts
from kvcompat.history.outline.facts import DROPOUT
from kvcompat.host import rope
from kvcompat.host.modules import backend_of, config_of
from kvcompat.host.structure import Structure
from kvcompat.legacy.attributes import Changed, Restored
from kvcompat.legacy.placement import rotary_for

# transformers asks attention whether it has these, also in compiled code, where a descriptor cannot see who asks.
_PROBED = {"config", "is_causal", "layer_idx", "num_key_value_groups"}


def _kind(family: Structure, layer: Any) -> str:
    index = next(part.layer_idx for part in layer.modules() if "layer_idx" in vars(part))
    return config_of(layer).layer_types[index]


def _rotary(family: Structure, module: Any) -> Any:
    return rotary_for(module, "stock_rotary", lambda: family.rotary_class(config=config_of(module)))


#: Those that were neither a setting nor a constant.
_MEANINGS: dict[str, Callable[[Structure, Any], Any]] = {
    "attention.rotary_emb": _rotary,
    "attention.rope_theta": lambda family, module: rope.rope_theta(config_of(module)),
    "attention.require_contiguous_qkv": lambda family, module: False,
    "attention._flash_attn_uses_top_left_mask": lambda family, module: False,
    "layer.attention_type": _kind,
    "layer.layer_type": _kind,
    "layer.is_sliding": lambda family, layer: _kind(family, layer) == "sliding_attention",
    "layer.config": lambda family, layer: config_of(layer),
    "decoder._use_sdpa": lambda family, decoder: backend_of(decoder.config) == "sdpa",
    "decoder._use_flash_attention_2": lambda family, decoder: backend_of(decoder.config) == "flash_attention_2",
}


def attributes(family: Structure, role: str) -> dict[str, Any]:
    once: Facts = {}
    for facts in family.past.conventions.values():
        once |= facts
    found: dict[str, Any] = {}
    for key in once.keys() - family.facts.keys() - (set() if family.has_rotary else {"attention.rotary_emb"}):
        owner, _, name = key.partition(".")
        if owner == role and name and name not in _PROBED and (compute := _meaning(family, key, once[key])):
            found[name] = Restored(compute)
    return found | _dropouts(family, role)


def _dropouts(family: Structure, role: str) -> dict[str, Any]:
    """Those that were modules, and that the host keeps as probabilities."""
    found = {}
    for key, value in family.facts.items():
        lasted = family.past.lifetime(partial(_is_dropout, key)) if "drop" in key and value != DROPOUT else None
        if lasted and key.startswith(f"{role}."):
            found[key.partition(".")[2]] = Changed(_as_module, last=lasted.last)
    return found


def _is_dropout(key: str, facts: Facts) -> bool:
    return facts.get(key) == DROPOUT


def _as_module(module: Any, rate: float) -> nn.Module:
    return nn.Dropout(rate).train(module.training)


def _meaning(family: Structure, key: str, value: str) -> Callable[[Any], Any] | None:
    if key in _MEANINGS:
        return partial(_MEANINGS[key], family)
    if value == DROPOUT:
        return None
    if value.startswith("config."):
        return lambda module: getattr(config_of(module), value.removeprefix("config."))
    return (lambda module: ast.literal_eval(value)) if value else None
