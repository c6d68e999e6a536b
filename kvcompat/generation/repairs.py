"""Faults of single releases that would give a wrong result when a cache is continued."""

from typing import Any

import torch

from kvcompat.host import capabilities
from kvcompat.patching import journal


def install() -> None:
    if capabilities.unmasks_wrong_rows:
        _unmask_the_right_rows()


def _unmask_the_right_rows() -> None:
    """sdpa lets left padding attend to everything. These releases count its rows as if there were no cache."""
    from transformers.modeling_attn_mask_utils import AttentionMaskConverter

    original = AttentionMaskConverter._unmask_unattended

    def _unmask_unattended(expanded_mask: torch.Tensor, attention_mask: torch.Tensor, unmasked_value: Any) -> Any:
        if expanded_mask.shape[2] == attention_mask.shape[1]:
            return original(expanded_mask, attention_mask, unmasked_value)
        return expanded_mask.masked_fill((expanded_mask != unmasked_value).all(-1, keepdim=True), unmasked_value)

    journal.set(AttentionMaskConverter, "_unmask_unattended", staticmethod(_unmask_unattended))
