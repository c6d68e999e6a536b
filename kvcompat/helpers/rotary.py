"""Rotary tables that are indexed by position."""

from functools import cached_property
from typing import Any

import torch
from torch import nn

from kvcompat.host import rope as settings
from kvcompat.ops.rotary import Rope, Tables, head_dim, rotate


class RotaryTable(nn.Module):
    """`table(x, seq_len)` gives cos and sin for the first positions; `table(x, position_ids)` for those given.

    It has no buffers: a checkpoint would not hold them, and 5.x `from_pretrained` would leave them uninitialised.
    `ndim=4` gives tables of [1, 1, seq_len, dim] for [seq_len, dim]. With `whole`, as in GPT-NeoX up to 4.34, they
    stay float32 and are not cut to `seq_len`.
    """

    def __init__(
        self,
        dim: int = 0,
        max_position_embeddings: int = 2048,
        base: float = 10000,
        device: Any = None,
        scaling_factor: float = 1.0,
        *,
        scaling: str = "default",
        ndim: int = 2,
        whole: bool = False,
        config: Any = None,
    ) -> None:
        super().__init__()
        given = Rope(dim, max_position_embeddings, base, scaling, scaling_factor)
        self._rope = rope = given if config is None else Rope.from_config(config)
        self.dim, self.max_position_embeddings, self.base = rope.dim, rope.max_positions, rope.base
        self.ndim, self.whole = ndim, whole
        self._longest = 0
        self._table: torch.Tensor | None = None  # layers share one table, which lives as long as any holds it

    @cached_property
    def inv_freq(self) -> torch.Tensor:
        return self._rope.frequencies()[0]

    @property
    def is_retuned(self) -> bool:
        """Whether old code has changed `inv_freq`. Rows for given positions follow that, as they did."""
        return "inv_freq" in vars(self) and not torch.equal(self.inv_freq.float().cpu(), self._rope.frequencies()[0])

    def forward(self, x: torch.Tensor, position_ids: Any = None, seq_len: Any = None) -> Tables:
        if torch.is_tensor(position_ids) and position_ids.ndim == 2:
            if not self.is_retuned:
                return _at(self._rope, x, position_ids)
            cos, sin = self._rope.rows(position_ids, 0, self.inv_freq).to(x.dtype)
            return cos, sin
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


def apply_rotary(
    q: torch.Tensor, k: torch.Tensor, cos: Any, sin: Any, position_ids: Any = None, unsqueeze_dim: int = 1
) -> Tables:
    """Llama's `apply_rotary_pos_emb` of any release. Whole tables are indexed by position; 3-D ones are rows."""
    if cos.ndim != 3:
        cos, sin = cos.flatten(0, -2)[position_ids], sin.flatten(0, -2)[position_ids]
    cos, sin = cos.unsqueeze(unsqueeze_dim), sin.unsqueeze(unsqueeze_dim)
    return rotate(q, cos, sin), rotate(k, cos, sin)


def rope_function(kind: str) -> Any:
    """`ROPE_INIT_FUNCTIONS[kind]`, which has lost the kind "default"."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    def compute(config: Any = None, device: Any = None, seq_len: Any = None, **given: Any) -> Any:
        if kind != "default":
            rates, amplitude = ROPE_INIT_FUNCTIONS[kind](config, seq_len=seq_len)
        elif config is None:
            rates, amplitude = Rope(given["dim"], base=given["base"]).frequencies()
        else:
            dim = int(head_dim(config) * settings.rotary_fraction(config))
            rates, amplitude = Rope(dim, base=settings.rope_theta(config)).frequencies()
        return rates.to(device), amplitude

    return compute


def _stock_table(attention: nn.Module) -> RotaryTable:
    # Kept out of the submodules, so that the model's structure stays as it is.
    if "_rotary_table" not in vars(attention):
        vars(attention)["_rotary_table"] = RotaryTable(config=attention.config)
    return vars(attention)["_rotary_table"]


def _at(rope: Rope, x: torch.Tensor, position_ids: torch.Tensor) -> Tables:
    cos, sin = rope.rows(position_ids, int(position_ids.max()) + 1 if rope.depends_on_length else 0).to(x.dtype)
    return cos, sin
