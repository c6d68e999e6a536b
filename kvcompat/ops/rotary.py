"""Rotary position embeddings: their settings, their tables, and the rotation itself."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any
from weakref import WeakValueDictionary

import torch

from kvcompat.host import rope as host
from kvcompat.host.compiler import is_compiling
from kvcompat.host.modules import KEPT, kept, member_of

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

    def frequencies_on(self, device: torch.device, length: int = 0) -> tuple[torch.Tensor, float]:
        """`frequencies`, uploaded once. They must not be written."""
        if is_compiling():
            return self.frequencies(length)
        is_stretched = self.depends_on_length and length > self.first_length
        return _uploaded(
            self, device, 0 if not is_stretched else length if self.kind == "dynamic" else self.first_length + 1
        )

    def compute(self, length: int, frequencies: torch.Tensor | None = None) -> torch.Tensor:
        """[2, length, dim] in float32: cosines, then sines."""
        device = "cpu" if frequencies is None else frequencies.device
        return self.rows(torch.arange(length, device=device), length, frequencies)

    def rows(self, positions: torch.Tensor, length: int, frequencies: torch.Tensor | None = None) -> torch.Tensor:
        """[2, *positions.shape, dim] in float32, as in a table of that length. Positions need not be whole."""
        rates, amplitude = (
            self.frequencies_on(positions.device, length) if frequencies is None else (frequencies.float(), 1.0)
        )
        positions = positions.float() / self.factor if self.kind == "linear" else positions.float()
        angles = (positions[..., None] * rates.to(positions.device)).tile(2)
        return torch.stack((angles.cos(), angles.sin())) * amplitude

    def table(self, length: int, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
        """`compute`, shared and at least `length` long."""
        if self.kind != "dynamic":  # rows do not depend on the length, so leave room to grow
            length = self.first_length * -(-length // self.first_length)
        return shared((self, length, device, dtype), lambda: self.compute(length).to(device, dtype))


@lru_cache(maxsize=32)
def _uploaded(rope: Rope, device: torch.device, length: int) -> tuple[torch.Tensor, float]:
    with torch.inference_mode(False):
        rates, amplitude = rope.frequencies(length)
        return rates.to(device), amplitude


def signed(sin: torch.Tensor) -> torch.Tensor:
    """With the first half negated here, swapping a tensor's halves is all that is left of `rotate_half`."""
    first, second = sin.chunk(2, dim=-1)
    return torch.cat((-first, second), dim=-1)


def turn(x: torch.Tensor, cos: torch.Tensor, signed_sin: torch.Tensor) -> torch.Tensor:
    width = cos.shape[-1]
    if width < x.shape[-1]:
        return torch.cat((turn(x[..., :width], cos, signed_sin), x[..., width:]), dim=-1)
    return x * cos + x.roll(width // 2, -1) * signed_sin


def rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    """Rotate as many leading channels as the tables have."""
    return turn(x, cos, signed(sin))


def rope_of(rotary: Any) -> Rope:
    """A rotary module's settings as they were first seen: assigning to `base` later never changed its tables."""
    store = kept(rotary)
    if "rope" not in store:
        config = member_of(rotary, "config")
        store["rope"] = _rope_from_attributes(rotary) if config is None else Rope.from_config(config)
    return store["rope"]


def _rope_from_attributes(rotary: Any) -> Rope:
    names = " ".join(cls.__name__ for cls in type(rotary).__mro__)
    factor = member_of(rotary, "scaling_factor") or 1.0
    kind = "dynamic" if "DynamicNTKScaling" in names else "linear" if "LinearScaling" in names else "default"
    dim = member_of(rotary, "dim") or rotary.head_dim
    return Rope(dim, rotary.max_position_embeddings, rotary.base, member_of(rotary, "rope_type") or kind, factor)


def is_altered(rotary: Any) -> bool:
    """Whether old code has given one of these modules tables of its own, or has written into those that it read."""
    members = vars(rotary)
    lent = members[KEPT].get("lent_tables") if KEPT in members else None
    if lent is not None and (lent._version or "cos_cached" in members or "sin_cached" in members):
        for name, table in zip(("cos_cached", "sin_cached"), members[KEPT].pop("lent_tables"), strict=True):
            if member_of(rotary, name) is None:
                members[name] = table
    return member_of(rotary, "cos_cached") is not None
