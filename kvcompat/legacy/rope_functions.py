"""`ROPE_INIT_FUNCTIONS["default"]`, which modeling files of 4.43 to 4.57 call for an unscaled model."""

from typing import Any

import torch

from kvcompat import history
from kvcompat.host import rope
from kvcompat.host.version import has
from kvcompat.journal import journal
from kvcompat.legacy.rope import Rope, head_dim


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


def restore() -> None:
    if has(history.ROPE_PARAMETERS):
        from transformers import modeling_rope_utils

        journal.set(modeling_rope_utils, "ROPE_INIT_FUNCTIONS", _WithDefault(modeling_rope_utils.ROPE_INIT_FUNCTIONS))
