"""A model's rotary embedding, with angles that stay exact at any position."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from kvcompat.errors import CompatError
from kvcompat.host.modules import member_of
from kvcompat.host.version import VERSION
from kvcompat.ops.rotary import Rope, is_altered, rope_of, turn

#: The kinds of scaling whose frequencies do not change with the length of the text.
STATIC_KINDS = ("default", "linear", "llama3", "yarn")


class Rotation(NamedTuple):
    """Rotates [..., tokens, size] by one set of angles, in float32. Channels beyond the rotary ones pass through."""

    cos: torch.Tensor
    signed_sin: torch.Tensor

    @classmethod
    def by(cls, angles: torch.Tensor, device: torch.device, amplitude: float = 1.0) -> "Rotation":
        cos, sin = (angles.cos() * amplitude).float(), (angles.sin() * amplitude).float()
        return cls(torch.cat((cos, cos), -1).to(device), torch.cat((-sin, sin), -1).to(device))

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return turn(x, self.cos, self.signed_sin, is_fused=True)


@dataclass(frozen=True)
class Rotary:
    #: Radians per position, in float64 on the CPU. In float32 an angle is 0.03 off by position 1,000,000.
    rates: torch.Tensor
    amplitude: float
    kind: str

    @classmethod
    def of_rope(cls, rope: Rope, length: int = 0) -> "Rotary":
        rates, amplitude = rope.frequencies(length)
        return cls(rates.double() / (rope.factor if rope.kind == "linear" else 1), amplitude, rope.kind)

    @classmethod
    def of_module(cls, module: Any, config: Any, length: int) -> "Rotary":
        """What a rotary module really applies to a text of this length. Casting the model rounds its frequencies."""
        kind = member_of(module, "rope_type") or Rope.from_config(config).kind
        if (amplitude := member_of(module, "attention_scaling")) is not None:
            return cls(module.inv_freq.cpu().double(), amplitude, kind)
        if kind not in ("default", "linear", "dynamic"):
            raise CompatError(f"kvcompat cannot follow the {kind} RoPE scaling of transformers {VERSION}. Upgrade it.")
        rope = rope_of(module)
        if rope.kind == "default" and not is_altered(module):  # it keeps no tables from before a cast
            return cls(module.inv_freq.cpu().double(), 1.0, rope.kind)
        return cls.of_rope(rope, length)

    def angles(self, positions: torch.Tensor) -> torch.Tensor:
        """From [batch, tokens] to [batch, 1, tokens, rates]."""
        return positions[:, None, :, None] * self.rates

    def to(self, positions: torch.Tensor, device: torch.device) -> Rotation:
        """For queries and keys as they were projected."""
        return Rotation.by(self.angles(positions), device, self.amplitude)

    def onward(self, distances: torch.Tensor, device: torch.device) -> Rotation:
        """For those that have been rotated already."""
        return Rotation.by(self.angles(distances), device)


def rotary_module(decoder: Any, attention: Any) -> Any:
    """None for ALiBi too, under which Falcon keeps a module that it does not use."""
    module = (
        member_of(decoder, "rotary_emb") or member_of(attention, "rotary_emb") or member_of(attention, "maybe_rotary")
    )
    return None if getattr(decoder.config, "alibi", False) else module


def rotary_of(decoder: Any, attention: Any, length: int) -> Rotary | None:
    module = rotary_module(decoder, attention)
    return None if module is None else Rotary.of_module(module, decoder.config, length)


def check_static(kind: str, user: str) -> None:
    if kind not in STATIC_KINDS:
        raise CompatError(
            f"{user} moves tokens to other positions, and cannot under {kind} RoPE scaling, whose frequencies change "
            "with the length of the text. Load the model without that scaling, or use H2OCache without rolling."
        )
