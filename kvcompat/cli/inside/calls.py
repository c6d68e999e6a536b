"""Seeing the calls that a program makes of its models, on any release, without touching them."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

CACHE_NAMES = ("cache", "past_key_values")


def around_model_calls(observe: Callable[[Any, dict[str, Any], Callable[[], Any]], Any]) -> None:
    """Have `observe(model, arguments, call)` make each call of a model, but for those that a model makes itself."""
    from transformers import PreTrainedModel

    thread = threading.local()

    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        call = super(PreTrainedModel, self).__call__
        if getattr(thread, "is_inside", False):
            return call(*args, **kwargs)
        thread.is_inside = True
        try:
            return observe(self, {**by_name(self, args), **kwargs}, lambda: call(*args, **kwargs))
        finally:
            thread.is_inside = False

    PreTrainedModel.__call__ = __call__


def by_name(model: Any, args: Sequence[Any]) -> dict[str, Any]:
    names = list(inspect.signature(model.forward).parameters)[1:] if len(args) > 1 else []
    return dict(zip(["input_ids", *names], args))


def cache_among(fields: Any) -> Any:
    """The cache in a call's arguments or in its result."""
    if isinstance(fields, dict):
        return next((value for name, value in fields.items() if name in CACHE_NAMES and value is not None), None)
    if isinstance(fields, (tuple, list)):  # return_dict=False, where layers are nested and hidden states are not
        return next((item for item in fields if stored_pairs(item)), None)
    return None


def stored_pairs(cache: Any) -> list[tuple[Any, Any]]:
    """The keys and values of each layer that has some. It calls no method of a cache, since one may change it."""
    if isinstance(cache, torch.Tensor):
        return []
    members = getattr(cache, "__dict__", {})
    if hasattr(cache, "self_attention_cache"):
        return stored_pairs(cache.self_attention_cache)
    pairs: list[tuple[Any, Any]]
    if "layers" in members:
        pairs = [(getattr(layer, "keys", None), getattr(layer, "values", None)) for layer in members["layers"]]
    elif "key_cache" in members:
        pairs = list(zip(members["key_cache"], members["value_cache"]))
    elif isinstance(cache, (tuple, list)):
        pairs = [(slot[0], slot[1]) for slot in cache if _is_slot(slot)]
    else:
        pairs = []
    pairs = [(keys, values) for keys, values in pairs if len(getattr(keys, "shape", ())) > 2]
    if any("max_cache_len" in vars(part) or "_max_cache_len" in vars(part) for part in _parts(cache)):
        pairs = [_filled(keys, values) for keys, values in pairs]
    return [(keys, values) for keys, values in pairs if keys.shape[-2]]


def _parts(cache: Any) -> list[Any]:
    return [part for part in (cache, *getattr(cache, "__dict__", {}).get("layers", ())) if hasattr(part, "__dict__")]


def _filled(keys: torch.Tensor, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """A static cache starts as zeros. Releases differ in how much they allocate, and when."""
    used = keys.ne(0).any(-1).flatten(0, -2).any(0).nonzero()
    length = int(used[-1]) + 1 if len(used) else 0
    return keys[..., :length, :], values[..., :length, :]


def _is_slot(slot: Any) -> bool:
    is_stacked = isinstance(slot, torch.Tensor) and slot.dim() == 5
    return (is_stacked or isinstance(slot, (tuple, list))) and len(slot) > 1
