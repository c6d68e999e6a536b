"""All that a bounded cache has to know about a decoder."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from kvcompat.eviction.rotation import Rotation, rotor

#: The kinds of RoPE scaling whose frequencies do not change with the length of the text.
_STATIC_KINDS = ("default", "linear", "llama3", "yarn", "proportional")


class Alibi(NamedTuple):
    """A bias for distance."""

    #: For each query head.
    slopes: tuple[float, ...]
    factor: float = 1.0
    #: Falcon multiplies them by each key's position in bfloat16.
    is_rounded: bool = False


@dataclass(frozen=True)
class Layer:
    """What positions do in one call of attention."""

    #: How many tokens the model itself looks at, the current one included.
    window: int | None = None
    rotation: Rotation | None = None
    alibi: Alibi | None = None


class Placed:
    """A layer on one device."""

    def __init__(self, layer: Layer, device: torch.device) -> None:
        self.window, self.alibi = layer.window, layer.alibi
        self.rotor = None if layer.rotation is None else rotor(layer.rotation, device)
        dtype = torch.bfloat16 if layer.alibi and layer.alibi.is_rounded else torch.float32
        self.slopes = torch.tensor(layer.alibi.slopes if layer.alibi else (), device=device, dtype=dtype)

    def bias(self, here: torch.Tensor, order: torch.Tensor) -> torch.Tensor:
        """For the places of queries and of keys, which broadcast to [..., key heads, group, new, keys]."""
        assert self.alibi is not None
        places = order if self.alibi.is_rounded else order - here
        return (self.slopes.view(order.shape[-4], -1, 1, 1) * places).float() * self.alibi.factor


@lru_cache(64)
@torch.inference_mode(False)
def placed(layer: Layer, device: torch.device) -> Placed:
    return Placed(layer, device)


@dataclass(frozen=True, eq=False)
class Architecture:
    #: In the order in which they attend.
    layers: tuple[Layer, ...]
    query_heads: tuple[int, ...]
    #: For attention that does not pass on its own.
    scales: tuple[float, ...] = ()
    #: Why a key cannot be moved to another position, if it cannot.
    obstacle: str | None = None
    #: How many positions there are, if they come from a table.
    positions: int | None = None
    #: Whether the decoder works on what its mask builder returns.
    needs_mask: bool = False
    #: The name of the cache among its outputs.
    cache_keyword: str = ""
    is_traceable: bool = False
    #: Where its modules keep their hooks. None if user code runs in it anyway.
    hooks: tuple[Any, ...] | None = None

    def __deepcopy__(self, memo: dict[int, Any]) -> "Architecture":
        return self


NOT_ROTARY = "this model has learned positions or ALiBi, not rotary ones"


def scaling_obstacle(kind: str) -> str | None:
    is_static = kind in _STATIC_KINDS
    return None if is_static else f"the frequencies of {kind} RoPE scaling change with the length of the text"
