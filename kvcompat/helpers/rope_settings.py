"""Read and set a config's rotary settings, which 5.0 moved into `rope_parameters`."""

from typing import Any

from kvcompat.host.rope import rope_scaling as get_rope_scaling
from kvcompat.host.version import HAS_ROPE_PARAMETERS

__all__ = ["get_rope_scaling", "get_rope_theta", "get_rotary_pct", "set_rope_scaling", "set_rope_theta"]


def get_rope_theta(config: Any, default: Any = 10000.0) -> Any:
    """The base of the rotary frequencies."""
    return _setting(config, "rope_theta", ("rope_theta", "rotary_emb_base"), default)


def get_rotary_pct(config: Any, default: Any = 1.0) -> Any:
    """The part of each head that is rotated."""
    return _setting(config, "partial_rotary_factor", ("rotary_pct",), default)


def set_rope_theta(config: Any, theta: float) -> None:
    if _parameters(config):
        config.rope_parameters = {**config.rope_parameters, "rope_theta": theta}
    if not _parameters(config) or "rope_theta" in vars(config):
        config.rope_theta = theta


def set_rope_scaling(config: Any, scaling: dict[str, Any] | None) -> None:
    """Replace the scaling, and keep the base."""
    if not _parameters(config):
        config.rope_scaling = scaling
        return
    kept = {key: value for key, value in _parameters(config).items() if key in ("rope_theta", "partial_rotary_factor")}
    scaling = scaling or {}
    config.rope_parameters = {**kept, **scaling, "rope_type": scaling.get("rope_type", scaling.get("type", "default"))}


def _parameters(config: Any) -> dict[str, Any]:
    return (HAS_ROPE_PARAMETERS and getattr(config, "rope_parameters", None)) or {}


def _setting(config: Any, key: str, attributes: tuple[str, ...], default: Any) -> Any:
    """A custom config may keep an attribute of its own, which is what the old code read."""
    found = (*(vars(config).get(name) for name in attributes), _parameters(config).get(key))
    return next((value for value in found if value is not None), default)
