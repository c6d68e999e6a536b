"""Rotary tables that are indexed by position."""

from typing import Any

import torch
from torch import nn

from kvcompat.ops.rotary import Rope, Tables


class RotaryTable(nn.Module):
    """`table(x, seq_len)` gives cos and sin for the first positions; `table(x, position_ids)` for those given.

    It has no buffers: a checkpoint would not hold them, and 5.x `from_pretrained` would leave them uninitialised.
    `ndim=4` gives tables of [1, 1, seq_len, dim] for [seq_len, dim]. With `whole`, as in GPT-NeoX up to 4.34, they
    stay float32 and are not cut to `seq_len`.
    """

    def __init__(
        self,
        dim: int,
        max_position_embeddings: int = 2048,
        base: float = 10000,
        device: Any = None,
        scaling_factor: float = 1.0,
        *,
        scaling: str = "default",
        ndim: int = 2,
        whole: bool = False,
    ) -> None:
        super().__init__()
        self.dim, self.max_position_embeddings, self.base = dim, max_position_embeddings, base
        self.ndim, self.whole = ndim, whole
        self._rope = Rope(dim, max_position_embeddings, base, scaling, scaling_factor)
        self._longest = 0
        self._table: torch.Tensor | None = None  # layers share one table, which lives as long as any holds it

    def forward(self, x: torch.Tensor, position_ids: Any = None, seq_len: Any = None) -> Tables:
        if torch.is_tensor(position_ids) and position_ids.ndim == 2:
            return _at(self._rope, x, position_ids)
        length = int(position_ids if seq_len is None else seq_len)
        # Dynamic scaling keeps the frequencies of the longest sequence so far.
        self._longest = max(self._longest, length, self._rope.first_length)
        self._table = self._rope.table(self._longest, x.device, torch.float32 if self.whole else x.dtype)
        cos, sin = self._table[:, : self._longest if self.whole else length]
        return (cos[None, None], sin[None, None]) if self.ndim == 4 else (cos, sin)


def rotary_table(attention: nn.Module, x: torch.Tensor, seq_len: Any, ndim: int = 2) -> Tables:
    """What a stock attention module's own `rotary_emb(x, seq_len)` used to return."""
    table = _stock_table(attention)
    table.ndim, table.whole = ndim, ndim == 4 and hasattr(attention, "rotary_ndims")
    return table.forward(x, seq_len=seq_len)


def rotary_at(attention: nn.Module, x: torch.Tensor, position_ids: torch.Tensor) -> Tables:
    """What its `rotary_emb(x, position_ids)` used to return: [batch, positions, dim]."""
    return _at(_stock_table(attention)._rope, x, position_ids)


def _stock_table(attention: nn.Module) -> RotaryTable:
    # Kept out of the submodules, so that the model's structure stays as it is.
    if "_rotary_table" not in vars(attention):
        rope = Rope.from_config(attention.config)
        vars(attention)["_rotary_table"] = table = RotaryTable(rope.dim, rope.max_positions, rope.base)
        table._rope = rope
    return vars(attention)["_rotary_table"]


def _at(rope: Rope, x: torch.Tensor, position_ids: torch.Tensor) -> Tables:
    cos, sin = rope.rows(position_ids, int(position_ids.max()) + 1 if rope.depends_on_length else 0).to(x.dtype)
    return cos, sin
