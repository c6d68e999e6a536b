"""One call of a model, or of a single layer, whose code is old."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from kvcompat.bridge.calls.shapes import Layout
from kvcompat.bridge.context import as_host, current_step
from kvcompat.bridge.detect.convention import Convention
from kvcompat.bridge.families import Family
from kvcompat.dating.dates import UNDATED, Date
from kvcompat.history.releases import Release
from kvcompat.legacy.calls import OldCall
from kvcompat.patching import assigned


@dataclass
class LayerCall:
    """One layer's part in a step."""

    index: int
    convention: Convention
    #: Its own slot in the tuple convention, and the whole Cache after it.
    past: Any
    stored: int = 0
    #: 2-D, fitted to `stored` if that was possible, or the caller's own 4-D mask.
    mask: torch.Tensor | None = None
    window: int | None = None
    attends: bool = True
    #: Set where old code has called the layer, and so has chosen what the attention gets.
    arguments: tuple[OldCall, dict[str, Any]] | None = None
    #: Its slot, or the Cache that it has returned.
    present: Any = None
    weights: torch.Tensor | None = None


@dataclass
class Step:
    family: Family
    #: These three are None for a single layer.
    decoder: Any
    layout: Layout | Any
    #: By the attention module or the layer that is linked. Code may put one module in several layers.
    calls: dict[Any, list[LayerCall]]
    positions: Any
    head_mask: torch.Tensor | None
    use_cache: bool
    output_attentions: bool
    cache_position: torch.Tensor | None = None
    #: The convention of each layer in `calls`.
    layers: dict[Any, Convention] = field(default_factory=dict)
    caller: Date = UNDATED
    #: Those that the user has replaced, and that the old release would have called.
    mask_builders: frozenset[str] = frozenset()
    #: Whether the host runs with the cache, so that old code gets the cache and the masks that the host hands down.
    follows_host: bool = False
    #: As in `OldCall`.
    reach: int = 0
    has_counted_positions: bool = False
    #: What the host has last passed to each linked module.
    from_host: dict[Any, dict[str, Any]] = field(default_factory=dict)
    #: What the host's own forward has returned, for each layer that old code is around.
    for_host: dict[Any, Any] = field(default_factory=dict)
    prepared: dict[Any, Any] = field(default_factory=dict)
    visits: dict[Any, int] = field(default_factory=lambda: defaultdict(int))

    def next_call(self, module: Any) -> LayerCall:
        calls = self.calls[module]
        self.visits[module] += 1
        return calls[(self.visits[module] - 1) % len(calls)]  # checkpointing visits each a second time

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with assigned(current_step, self):
            return as_host(function, *args, **kwargs)


def context_for(decoder: Any, release: Release, device: torch.device) -> OldCall:
    rotary = decoder._modules.get("rotary_emb")
    frequencies = None if rotary is None else rotary._buffers.get("inv_freq")
    return OldCall(release, device, {}, torch.float32 if frequencies is None else frequencies.dtype)
