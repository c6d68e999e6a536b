"""Living with `torch.compile`, whose tracer cannot follow context variables or stack frames."""

import ctypes
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch

is_compiling: Callable[[], bool] = getattr(torch.compiler, "is_compiling", None) or torch._utils.is_compiling
#: The part of that question which has to come before a context variable is read. It is quicker to answer.
is_tracing: Callable[[], bool] = getattr(torch.compiler, "is_dynamo_compiling", is_compiling)


def constant_when_compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compiler.assume_constant_result`, without the second that importing the tracer takes."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def constant_for_module(function: Callable[..., Any]) -> Callable[..., Any]:
    """The same, where the first argument is a module. Up to torch 2.10 the tracer can pass on only its address."""

    @constant_when_compiled
    def by_address(address: int, *rest: Any) -> Any:
        return function(ctypes.cast(address, ctypes.py_object).value, *rest)  # the traced frame keeps it alive

    def ask(module: Any, *rest: Any) -> Any:
        return by_address(id(module), *rest) if is_tracing() else function(module, *rest)

    return ask


def outside_graph(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compiler.disable(function)


def keep_addresses(*owners: Any) -> None:
    """CUDA graphs may write into these objects' tensors, which they would otherwise copy on each step."""
    for tensor in (value for owner in owners for value in vars(owner).values()):
        if isinstance(tensor, torch.Tensor) and not tensor.is_cpu:
            getattr(import_module("torch._dynamo"), "mark_static_address", id)(tensor)
