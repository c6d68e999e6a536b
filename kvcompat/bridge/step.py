"""One call of a model whose attention is tuple-era."""

from collections import defaultdict
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from kvcompat.bridge.dialect import Dialect
    from kvcompat.bridge.families import Family
    from kvcompat.bridge.layout import Layout


@dataclass
class LayerCall:
    """One layer's part in a step."""

    index: int
    dialect: "Dialect"
    past: Any
    stored: int
    #: 2-D, fitted to `stored` if that was possible, or the caller's own 4-D mask.
    mask: torch.Tensor | None
    window: int | None
    present: Any = None
    weights: torch.Tensor | None = None


@dataclass
class Step:
    family: "Family"
    decoder: Any
    layout: "Layout"
    #: By attention module. Code may put one module in several layers.
    calls: dict[Any, list[LayerCall]]
    positions: torch.Tensor
    head_mask: torch.Tensor | None
    use_cache: bool
    output_attentions: bool
    prepared: dict[Any, Any] = field(default_factory=dict)
    visits: dict[Any, int] = field(default_factory=lambda: defaultdict(int))

    def next_call(self, module: Any) -> LayerCall:
        calls = self.calls[module]
        self.visits[module] += 1
        return calls[(self.visits[module] - 1) % len(calls)]  # checkpointing visits each a second time

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        token = current_step.set(self)
        try:
            return function(*args, **kwargs)
        finally:
            current_step.reset(token)


current_step: ContextVar[Step | None] = ContextVar("current_step", default=None)

#: Stands in for each stock attention forward. It gets the module, then the arguments of that call.
takeover: ContextVar[Callable[..., Any] | None] = ContextVar("takeover", default=None)
