"""The old `apply_rotary_pos_emb`, and `ROPE_INIT_FUNCTIONS["default"]`. Pickled models also look for `Rope` here."""

from typing import Any

import torch

from kvcompat.host import capabilities, rope
from kvcompat.ops.rotary import Rope, head_dim, signed, turn
from kvcompat.patching import journal


def _rows(cos: torch.Tensor, sin: torch.Tensor, positions: Any, head_axis: int) -> tuple[torch.Tensor, torch.Tensor]:
    if cos.dim() != 3:
        cos, sin = cos.flatten(0, -2)[positions], sin.flatten(0, -2)[positions]
    return cos.unsqueeze(head_axis), signed(sin).unsqueeze(head_axis)


def apply_rotary_pos_emb(
    q: torch.Tensor,
    k: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    position_ids: torch.Tensor | None = None,
    unsqueeze_dim: int = 1,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Tables (2-D or 4-D) are indexed by position. 3-D values have been gathered already."""
    cos, sin = _rows(cos, sin, position_ids, unsqueeze_dim)
    return turn(q, cos, sin), turn(k, cos, sin)


def default_frequencies(
    config: Any = None, device: Any = None, seq_len: int | None = None, **settings: Any
) -> tuple[torch.Tensor, float]:
    if config is not None:
        settings = {"dim": int(head_dim(config) * rope.rotary_fraction(config)), "base": rope.rope_theta(config)}
    frequencies, amplitude = Rope(settings["dim"], base=settings["base"]).frequencies()
    return frequencies.to(device or torch.empty(0).device), amplitude


class _WithDefault(dict[str, Any]):
    """Has no such key, since transformers would prefer it to each model's own function."""

    def __init__(self, shared: dict[str, Any]) -> None:
        super().__init__(shared)
        self._shared = shared

    def __missing__(self, kind: str) -> Any:
        return default_frequencies if kind == "default" else self._shared[kind]

    def __setitem__(self, kind: str, function: Any) -> None:
        super().__setitem__(kind, function)
        self._shared[kind] = function  # modules that were imported earlier still hold that one

    def update(self, *args: Any, **kwargs: Any) -> None:
        for kind, function in dict(*args, **kwargs).items():
            self[kind] = function


def install_functions() -> None:
    if capabilities.has_rope_parameters:
        from transformers import modeling_rope_utils

        journal.set(modeling_rope_utils, "ROPE_INIT_FUNCTIONS", _WithDefault(modeling_rope_utils.ROPE_INIT_FUNCTIONS))
