"""Attending in a model's place, as one of the host's attention functions. The model itself is not changed."""

from collections.abc import Callable
from typing import Any

import torch
from transformers import PretrainedConfig

from kvcompat.host.attention import ATTENTION_FUNCTIONS, MASK_FUNCTIONS, takeover, under
from kvcompat.patching import journal

#: The host builds no mask for the first, since it is not in the registry of masks.
BACKEND, BACKEND_WITH_MASKS = "kvcompat", "kvcompat_with_masks"


class Takeover:
    """One call of a decoder. Only this thread sees the other backend, and only on the decoder's config."""

    backend = BACKEND
    #: Whether a stock decoder's mask builders are skipped, and what they then return.
    skips_masks = True
    mask: torch.Tensor | None = None
    #: Whether nobody else sees the tensors that it makes. Torch then spends less on each operation.
    is_private = False
    #: Stands in for the whole forward of stock attention that does not use the registry.
    forward: Callable[..., Any] | None = None

    def __init__(self, config: Any) -> None:
        self.config = config

    def attend(
        self, module: Any, query: Any, key: Any, value: Any, attention_mask: Any, *args: Any, **kwargs: Any
    ) -> Any:
        raise NotImplementedError

    def build_mask(self, **kwargs: Any) -> torch.Tensor:
        raise NotImplementedError

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with torch.inference_mode() if self.is_private else torch.no_grad():
            return under(self, function, *args, **kwargs)


# CPython keeps frames in chunks of 16 kB, and maps a new one for each call that crosses an end. If that falls inside a
# layer, a narrow model takes half as long again. A frame of this size starts a chunk with room for all that follows.
Takeover.run.__code__ = Takeover.run.__code__.replace(co_stacksize=4200)


def _attend(*args: Any, **kwargs: Any) -> Any:
    return takeover.call.attend(*args, **kwargs)


def _build_mask(**kwargs: Any) -> Any:
    return takeover.call.build_mask(**kwargs)


def install() -> None:
    if ATTENTION_FUNCTIONS is None:
        return
    stock = vars(PretrainedConfig)["_attn_implementation"]
    read = stock.fget

    def backend(config: Any) -> Any:
        call = takeover.call
        return read(config) if call is None or call.config is not config else call.backend

    journal.set(PretrainedConfig, "_attn_implementation", property(backend, stock.fset))
    for name in (BACKEND, BACKEND_WITH_MASKS):
        journal.set_item(ATTENTION_FUNCTIONS, name, _attend)
    if MASK_FUNCTIONS is not None:
        journal.set_item(MASK_FUNCTIONS, BACKEND_WITH_MASKS, _build_mask)
