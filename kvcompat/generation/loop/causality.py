"""Catch attention that takes several new tokens on top of a cache, but lets them see one another.

Code that was only ever given one may leave out the mask. It then raises nothing, so the kernels' calls are watched.
"""

from collections.abc import Container
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from kvcompat.dating.functions import named
from kvcompat.host.compiler import is_compiling

# Anything added to a score that is above this leaves the key in view.
_HIDES = -1e3


class NotCausal(RuntimeError):
    pass


class CausalityWatch(TorchFunctionMode):
    """Raises `NotCausal` from the first such layer, as a shape error would."""

    def __init__(self, queries: int, keys: Container[int]) -> None:
        """The sizes tell self-attention from other uses of the same functions."""
        super().__init__()
        self.queries, self.keys = queries, keys
        #: False if attention has run on some other kernel, so that only its result can tell.
        self.has_seen = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if not is_compiling() and self._is_wrong(getattr(function, "__name__", ""), args, kwargs or {}, result):
            raise NotCausal
        return result

    def _is_wrong(self, name: str, args: Any, kwargs: dict[str, Any], result: Any) -> bool:
        if name == "softmax":
            return result.dim() > 2 and self._fits(*result.shape[-2:]) and bool((result[..., -2, -1] > 0).any())
        if name == "scaled_dot_product_attention":
            given = named(("query", "key", "value", "attn_mask"), args, kwargs)
            return self._fits(given["query"].shape[-2], given["key"].shape[-2]) and _leaks(given.get("attn_mask"))
        return False

    def _fits(self, queries: int, keys: int) -> bool:
        fits = 1 < queries == self.queries and keys in self.keys
        self.has_seen |= fits
        return fits


def _leaks(mask: Any) -> bool:
    """With no mask, `is_causal` is wrong too: it lines the queries up with the first keys, not the last."""
    if type(mask) is not torch.Tensor:  # a subclass is one of torch's causal biases
        return mask is None
    last_key = torch.atleast_2d(mask)[..., -2:, -1][..., 0]  # as the query before it sees it
    return bool((last_key if mask.dtype == torch.bool else last_key > _HIDES).any())
