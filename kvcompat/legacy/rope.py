"""Rotary position embeddings as tables that are indexed by position."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

import torch

from kvcompat.host import rope as host

_shared: WeakValueDictionary[Hashable, torch.Tensor] = WeakValueDictionary()


def shared(key: Hashable, build: Callable[[], torch.Tensor]) -> torch.Tensor:
    """One constant tensor for all the layers that hold it, freed with the last of them."""
    tensor = _shared.get(key)
    if tensor is None:
        with torch.inference_mode(False), torch.device("cpu"):  # it may be built under either, and outlive both
            tensor = _shared[key] = build()
    return tensor


def head_dim(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


@dataclass(frozen=True)
class Rope:
    """All that determines a table."""

    dim: int
    max_positions: int = 2048
    base: float = 10000
    kind: str = "default"
    factor: float = 1.0
    # The host computes the later kinds of scaling from a config; `details` tells such configs apart.
    details: str = ""
    config: Any = field(default=None, compare=False, repr=False)

    @classmethod
    def from_config(cls, config: Any) -> "Rope":
        scaling = host.rope_scaling(config) or {"type": "default"}
        dim = int(head_dim(config) * host.rotary_fraction(config))
        settings = dim, config.max_position_embeddings, host.rope_theta(config), scaling["type"]
        if scaling["type"] in ("default", "linear", "dynamic"):
            return cls(*settings, scaling.get("factor", 1.0))
        return cls(*settings, details=repr(scaling), config=config)

    @property
    def first_length(self) -> int:
        """How many positions a table starts with. LongRoPE's frequencies change beyond its original context."""
        if self.kind != "longrope":
            return self.max_positions
        original = (host.rope_scaling(self.config) or {}).get("original_max_position_embeddings")
        return getattr(self.config, "original_max_position_embeddings", None) or original or self.max_positions

    def frequencies(self, length: int = 0) -> tuple[torch.Tensor, float]:
        """Radians per position, and the amplitude, for a table of this length."""
        if self.config is not None:
            return host.scaled_frequencies(self.config, self.kind, length)
        base = self.base
        if self.kind == "dynamic" and length > self.max_positions:
            stretch = self.factor * length / self.max_positions - (self.factor - 1)
            base *= stretch ** (self.dim / (self.dim - 2))
        return 1.0 / base ** (torch.arange(0, self.dim, 2, device="cpu").float() / self.dim), 1.0

    def compute(self, length: int, frequencies: torch.Tensor | None = None) -> torch.Tensor:
        """[2, length, dim] in float32: cosines, then sines."""
        rates, amplitude = self.frequencies(length) if frequencies is None else (frequencies.float(), 1.0)
        positions = torch.arange(length, dtype=torch.float32, device=rates.device)
        if self.kind == "linear":
            positions = positions / self.factor
        angles = (positions[:, None] * rates).repeat(1, 2)
        return torch.stack((angles.cos(), angles.sin())) * amplitude

    def table(self, length: int, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
        """`compute`, shared and at least `length` long."""
        if self.kind != "dynamic":  # rows do not depend on the length, so leave room to grow
            length = self.first_length * -(-length // self.first_length)
        return shared((self, length, device, dtype), lambda: self.compute(length).to(device, dtype))


def rotate_half(x: torch.Tensor) -> torch.Tensor:
    first, second = x.chunk(2, dim=-1)
    return torch.cat((-second, first), dim=-1)


def rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    """Rotate as many leading channels as the tables have."""
    width = cos.shape[-1]
    if width < x.shape[-1]:
        return torch.cat((rotate(x[..., :width], cos, sin), x[..., width:]), dim=-1)
    return x * cos + rotate_half(x) * sin


def apply_rotary_pos_emb(
    q: torch.Tensor,
    k: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    position_ids: torch.Tensor | None = None,
    unsqueeze_dim: int = 1,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Tables (2-D or 4-D) are indexed by position. 3-D values have been gathered already."""
    if cos.dim() != 3:
        cos, sin = cos.flatten(0, -2)[position_ids], sin.flatten(0, -2)[position_ids]
    cos, sin = cos.unsqueeze(unsqueeze_dim), sin.unsqueeze(unsqueeze_dim)
    return rotate(q, cos, sin), rotate(k, cos, sin)
