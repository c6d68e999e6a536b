"""Llama and its kin returned float32 logits, whatever the model's dtype, and sampling loops rely on that."""

from collections.abc import Callable
from typing import Any

import torch

from kvcompat.bridge import state
from kvcompat.host.version import FLOAT_LOGITS_UNTIL


def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        outputs = original(self, *args, **kwargs)
        written_for, record = state.written_for(self.model), state.bridged(self.model)
        if not (written_for <= FLOAT_LOGITS_UNTIL if written_for else record and record.is_legacy):
            return outputs
        if isinstance(outputs, tuple):
            return tuple(item.float() if isinstance(item, torch.Tensor) else item for item in outputs)
        outputs.logits = outputs.logits.float()
        return outputs

    return forward
