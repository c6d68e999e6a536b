"""`verify --float32`: wherever the program asks for half precision, it gets float32."""

from __future__ import annotations

import functools
from typing import Any

import torch
import transformers

_HALF = (torch.float16, torch.bfloat16)


def use_float32() -> None:
    torch.Tensor.half = torch.Tensor.bfloat16 = torch.Tensor.float  # type: ignore[method-assign]
    for owner, name in ((torch.Tensor, "to"), (torch.Tensor, "type"), (torch, "set_default_dtype")):
        setattr(owner, name, _widening(getattr(owner, name)))
    for name in ("__enter__", "__exit__"):
        setattr(torch.autocast, name, lambda *args: None)
    model_class = transformers.PreTrainedModel
    load = model_class.from_pretrained.__func__

    @functools.wraps(load)
    def from_pretrained(*args: Any, **kwargs: Any) -> Any:
        # Every release takes the older name, and some would keep the checkpoint's precision if none were given.
        names = [name for name in ("dtype", "torch_dtype") if name in kwargs] or ["torch_dtype"]
        kwargs.update(dict.fromkeys(names, torch.float32))
        return load(*args, **kwargs)

    model_class.from_pretrained = classmethod(from_pretrained)


def _widening(function: Any) -> Any:
    def wide(value: Any) -> Any:
        return torch.float32 if isinstance(value, torch.dtype) and value in _HALF else value

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*map(wide, args), **{name: wide(value) for name, value in kwargs.items()})

    return call
