"""Rotary position embeddings as tables that are indexed by position."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

import torch

from kvcompat.host import rope as host
from kvcompat.host.compiler import is_compiling
from kvcompat.legacy.calls import old_call

_shared: WeakValueDictionary[Hashable, torch.Tensor] = WeakValueDictionary()

Tables = tuple[torch.Tensor, torch.Tensor]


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

    @property
    def depends_on_length(self) -> bool:
        return self.kind in ("dynamic", "longrope")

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
        device = "cpu" if frequencies is None else frequencies.device
        return self.rows(torch.arange(length, device=device), length, frequencies)

    def rows(self, positions: torch.Tensor, length: int, frequencies: torch.Tensor | None = None) -> torch.Tensor:
        """[2, *positions.shape, dim] in float32, as in a table of that length. Positions need not be whole."""
        rates, amplitude = self.frequencies(length) if frequencies is None else (frequencies.float(), 1.0)
        positions = positions.float() / self.factor if self.kind == "linear" else positions.float()
        angles = (positions[..., None] * rates.to(positions.device)).tile(2)
        return torch.stack((angles.cos(), angles.sin())) * amplitude

    def table(self, length: int, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
        """`compute`, shared and at least `length` long."""
        if self.kind != "dynamic":  # rows do not depend on the length, so leave room to grow
            length = self.first_length * -(-length // self.first_length)
        return shared((self, length, device, dtype), lambda: self.compute(length).to(device, dtype))


def _signed(sin: torch.Tensor) -> torch.Tensor:
    """With the first half negated here, swapping a tensor's halves is all that is left of `rotate_half`."""
    first, second = sin.chunk(2, dim=-1)
    return torch.cat((-first, second), dim=-1)


def _turn(x: torch.Tensor, cos: torch.Tensor, signed_sin: torch.Tensor) -> torch.Tensor:
    width = cos.shape[-1]
    if width < x.shape[-1]:
        return torch.cat((_turn(x[..., :width], cos, signed_sin), x[..., width:]), dim=-1)
    return x * cos + x.roll(width // 2, -1) * signed_sin


def rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    """Rotate as many leading channels as the tables have."""
    return _turn(x, cos, _signed(sin))


def _rows(cos: torch.Tensor, sin: torch.Tensor, positions: Any, head_axis: int) -> tuple[torch.Tensor, torch.Tensor]:
    if cos.dim() != 3:
        cos, sin = cos.flatten(0, -2)[positions], sin.flatten(0, -2)[positions]
    return cos.unsqueeze(head_axis), _signed(sin).unsqueeze(head_axis)


def apply_rotary_pos_emb(
    q: torch.Tensor,
    k: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    position_ids: torch.Tensor | None = None,
    unsqueeze_dim: int = 1,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Tables (2-D or 4-D) are indexed by position. 3-D values have been gathered already."""
    call = None if is_compiling() else old_call.get()
    # The layers of a decoding step look up the same row of the step's shared tables. Old code edits positions in
    # place, so they are compared by value, which is free only on the CPU.
    is_shared = call is not None and (id(cos), id(sin)) in call.memo
    if call and is_shared and position_ids is not None and position_ids.is_cpu and position_ids.shape == (1, 1):
        key = id(cos), id(sin), position_ids.item(), unsqueeze_dim
        if key not in call.memo:
            call.memo[key] = _rows(cos, sin, position_ids, unsqueeze_dim)
        cos, sin = call.memo[key]
    else:
        cos, sin = _rows(cos, sin, position_ids, unsqueeze_dim)
    return _turn(q, cos, sin), _turn(k, cos, sin)
