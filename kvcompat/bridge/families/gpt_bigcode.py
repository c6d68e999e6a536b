"""GPT-BigCode, which StarCoder is. A slot was one tensor, with the values beside the keys."""

from typing import Any

import torch

from kvcompat import history
from kvcompat.bridge.families.base import Family
from kvcompat.caches.pairs import Slot
from kvcompat.dating.dates import Date
from kvcompat.history.releases import Release
from kvcompat.ops import masks


def _attn(
    self: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any = None,
    head_mask: Any = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The keys come transposed. Where heads share them, scores are [batch, queries, heads, keys]."""
    shape = query.shape
    if self.multi_query:
        query, key, value = query.unflatten(-1, (self.num_heads, -1)), key[:, None], value[:, None]
        head_mask = None if head_mask is None else head_mask.transpose(1, 2)
    scores = (query @ key).to(torch.float32 if self.attention_softmax_in_fp32 else query.dtype)
    scores = scores / self.head_dim**0.5 if self.scale_attn_weights else scores
    if attention_mask is not None:
        scores = scores.masked_fill(~attention_mask, torch.finfo(scores.dtype).min)
    weights = self.attn_dropout(scores.softmax(-1).to(value.dtype))
    weights = weights if head_mask is None else weights * head_mask
    return (weights @ value).reshape(shape), weights


class GPTBigCode(Family):
    is_described = True
    unpacked_since = history.BIGCODE_UNPACKED

    def attributes(self) -> dict[str, Any]:
        return {
            **super().attributes(),
            "_attn": _attn,
            "_get_mask_value": lambda module, device, dtype: torch.full((), torch.finfo(dtype).min).to(device, dtype),
        }

    def counts_by_mask(self, date: Date) -> bool:
        return date.is_before(self.unpacked_since)

    def in_form(self, mask: torch.Tensor, release: Release, config: Any) -> torch.Tensor:
        if release >= self.unpacked_since:
            return mask
        return (mask == 0).transpose(1, 2) if config.multi_query else mask == 0

    def additive(self, mask: torch.Tensor, dtype: torch.dtype, release: Release, config: Any) -> torch.Tensor:
        if mask.dtype != torch.bool:
            return mask
        is_turned = release < self.unpacked_since and config.multi_query
        return masks.additive(~(mask.transpose(1, 2) if is_turned else mask), dtype)

    def is_packed(self, slot: Slot) -> bool:
        return isinstance(slot, torch.Tensor) and slot.dim() < 5

    def packed(self, slot: Slot) -> Slot:
        return slot if self.is_packed(slot) else torch.cat(tuple(slot), -1).squeeze(1)

    def unpacked(self, slot: Slot, batch: int) -> Slot:
        return (slot[:, None] if slot.dim() == 3 else slot).chunk(2, -1)
