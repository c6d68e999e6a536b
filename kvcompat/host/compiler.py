"""Living with `torch.compile`, whose tracer cannot follow context variables or stack frames."""

from collections.abc import Callable

import torch

is_compiling: Callable[[], bool] = getattr(torch.compiler, "is_compiling", lambda: False)  # torch 2.3 and later
#: The part of that question which has to come before a context variable is read. It is quicker to answer.
is_tracing: Callable[[], bool] = getattr(torch.compiler, "is_dynamo_compiling", is_compiling)


def constant_when_compiled(function: Callable[..., bool]) -> Callable[..., bool]:
    """`torch.compiler.assume_constant_result`, without the second that importing the tracer takes."""
    vars(function)["_dynamo_marked_constant"] = True
    return function
