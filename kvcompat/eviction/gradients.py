"""A loop that forgot `no_grad` runs, but `backward` must not go on with part of the gradient."""

from typing import Any

import torch

from kvcompat.errors import CompatError
from kvcompat.host.compiler import is_tracing

_MESSAGE = "SinkCache and H2OCache overwrite their tensors, and give no gradients. Train without a cache."


def _refuse(_: torch.Tensor) -> None:
    raise CompatError(_MESSAGE)


class _Refusal(torch.autograd.Function):
    """The compiler follows `backward` at once, so here the error is an operation of the graph."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        ctx.shape, ctx.dtype = weight.shape, weight.dtype
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[None, torch.Tensor]:
        total = gradient.sum()
        torch._assert_async(total.abs() < 0, _MESSAGE)
        return None, total.to(ctx.dtype).expand(ctx.shape)


def without_gradient(tensor: torch.Tensor, model: Any = None) -> torch.Tensor:
    if not torch.is_grad_enabled():
        return tensor
    if is_tracing():
        trained = [weight for weight in (model.parameters() if model is not None else ()) if weight.requires_grad]
        return _Refusal.apply(tensor, trained[-1]) if trained else tensor
    tensor = tensor.clone().requires_grad_()
    tensor.register_hook(torch.utils.hooks.unserializable_hook(_refuse))
    return tensor
