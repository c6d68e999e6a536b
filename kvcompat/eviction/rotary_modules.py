"""What a stock rotary module applies, for attention that does not use the host's registry."""

from typing import Any, NamedTuple

import torch

from kvcompat.errors import CompatError
from kvcompat.eviction.rotation import Rotation
from kvcompat.host.modules import member_of
from kvcompat.host.version import VERSION
from kvcompat.ops.rotary import Rope, is_altered, rope_of


class Rotary(NamedTuple):
    #: Radians per position, for each pair of channels.
    rates: torch.Tensor
    amplitude: float
    kind: str

    @classmethod
    def of_rope(cls, rope: Rope, length: int = 0) -> "Rotary":
        with torch.device("cpu"):
            rates, amplitude = rope.frequencies(length)
        return cls(rates.double() / (rope.factor if rope.kind == "linear" else 1), amplitude, rope.kind)

    @classmethod
    def of_module(cls, module: Any, config: Any, length: int) -> "Rotary":
        """For a text of this length. Casting the model rounds its frequencies."""
        kind = member_of(module, "rope_type") or Rope.from_config(config).kind
        if (amplitude := member_of(module, "attention_scaling")) is not None:
            return cls(module.inv_freq, amplitude, kind)
        if kind not in ("default", "linear", "dynamic"):
            raise CompatError(f"kvcompat cannot follow the {kind} RoPE scaling of transformers {VERSION}. Upgrade it.")
        rope = rope_of(module)
        if rope.kind == "default" and not is_altered(module):  # it keeps no tables from before a cast
            return cls(module.inv_freq, 1.0, rope.kind)
        return cls.of_rope(rope, length)

    def rotation(self, size: int) -> Rotation:
        return Rotation.of_pairs(self.rates.tolist(), size)


def rotary_module(decoder: Any, attention: Any) -> Any:
    """None for ALiBi too, under which Falcon keeps a module that it does not use."""
    module = (
        member_of(decoder, "rotary_emb") or member_of(attention, "rotary_emb") or member_of(attention, "maybe_rotary")
    )
    return None if getattr(decoder.config, "alibi", False) else module


def rotary_of(decoder: Any, attention: Any, length: int) -> Rotary | None:
    module = rotary_module(decoder, attention)
    return None if module is None else Rotary.of_module(module, decoder.config, length)
