"""A config's rotary settings, wherever the host keeps them."""

import inspect
from typing import Any

import torch
from torch import nn

from kvcompat import history
from kvcompat.errors import CompatError
from kvcompat.host.version import VERSION, has

_NOT_SCALING = ("rope_theta", "partial_rotary_factor")


def parameters(config: Any) -> dict[str, Any]:
    """The 5.x dictionary, which is empty on earlier releases."""
    return (getattr(config, "rope_parameters", None) or {}) if has(history.ROPE_PARAMETERS) else {}


def _setting(config: Any, key: str, *attributes: str, default: Any) -> Any:
    """An attribute comes before `key` of the dictionary: a custom config may keep one, and old code read it."""
    found = (*(vars(config).get(name) for name in attributes), parameters(config).get(key))
    return next((value for value in found if value is not None), default)


def rope_theta(config: Any, default: Any = 10000.0) -> Any:
    """The base of the rotary frequencies."""
    return _setting(config, "rope_theta", "rotary_emb_base", "rope_theta", default=default)


def rotary_fraction(config: Any, default: Any = 1.0) -> Any:
    """The part of each head that is rotated."""
    return _setting(config, "partial_rotary_factor", "rotary_pct", "partial_rotary_factor", default=default)


def set_rope_theta(config: Any, theta: float) -> None:
    if parameters(config):
        config.rope_parameters = {**config.rope_parameters, "rope_theta": theta}
    if not parameters(config) or "rope_theta" in vars(config):
        vars(config)["rope_theta"] = theta


def set_rope_scaling(config: Any, scaling: dict[str, Any] | None) -> None:
    """Replace the scaling, and keep the base, which assigning to `rope_scaling` forgets on 5.x."""
    if not parameters(config):
        config.rope_scaling = scaling
        return
    kept = {key: value for key, value in parameters(config).items() if key in _NOT_SCALING}
    scaling = scaling or {}
    config.rope_parameters = {**kept, **scaling, "rope_type": scaling.get("rope_type", scaling.get("type", "default"))}


def rope_scaling(config: Any) -> dict[str, Any] | None:
    """None for an unscaled model, else the scaling settings, with their kind under "type"."""
    settings = parameters(config) or vars(config).get("rope_scaling") or {}
    kind = settings.get("rope_type", settings.get("type", "default"))
    if kind == "default":
        return None
    scaling = {key: value for key, value in settings.items() if key not in _NOT_SCALING}
    if kind in ("linear", "dynamic"):  # old code insists on exactly two keys for these
        scaling.pop("rope_type", None)
    return {**scaling, "type": kind}


def scaled_frequencies(config: Any, kind: str, length: int) -> tuple[torch.Tensor, float]:
    """Frequencies and amplitude for the kinds of scaling that came after the old rotary classes, such as llama3."""
    try:
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        compute = ROPE_INIT_FUNCTIONS[kind]
    except (ImportError, KeyError):
        raise CompatError(f"transformers {VERSION} has no RoPE scaling named {kind!r}; upgrade it.") from None
    return compute(config, device=torch.device("cpu"), seq_len=length)


def takes_seq_len(rotary_class: type[nn.Module]) -> bool:
    """Whether its forward is the old one, which returns tables."""
    parameters = inspect.signature(rotary_class.forward).parameters
    return "seq_len" in parameters and "position_ids" not in parameters
