"""A config's rotary settings, wherever the installed release keeps them."""

from typing import Any

import torch

from kvcompat.errors import CompatError
from kvcompat.host.version import HAS_ROPE_PARAMETERS, VERSION


def _parameters(config: Any) -> dict[str, Any]:
    return (getattr(config, "rope_parameters", None) or {}) if HAS_ROPE_PARAMETERS else {}


def _setting(config: Any, key: str, *attributes: str, default: float) -> float:
    """`key` of the 5.x dictionary, else the first of the attributes that earlier releases used."""
    found = (_parameters(config).get(key), *(vars(config).get(name) for name in attributes))
    return next((value for value in found if value is not None), default)


def rope_theta(config: Any) -> float:
    return _setting(config, "rope_theta", "rotary_emb_base", "rope_theta", default=10000.0)


def rotary_fraction(config: Any) -> float:
    """The part of each head that is rotated."""
    return _setting(config, "partial_rotary_factor", "rotary_pct", "partial_rotary_factor", default=1.0)


def rope_scaling(config: Any) -> dict[str, Any] | None:
    """None for an unscaled model, else the scaling settings, with their kind under "type"."""
    settings = _parameters(config) or vars(config).get("rope_scaling") or {}
    kind = settings.get("rope_type", settings.get("type", "default"))
    if kind == "default":
        return None
    scaling = {key: value for key, value in settings.items() if key not in ("rope_theta", "partial_rotary_factor")}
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
