"""Who is calling an old function: transformers, in its present convention, or more old code."""

import inspect
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from torch import nn

from kvcompat.errors import CompatError

_HOST = ("transformers.models.", "transformers.generation.")
_PLUMBING = ("transformers.", "torch.", "accelerate.", "kvcompat.", "functools", "contextlib")


def _frames() -> Iterator[FrameType]:
    frame = sys._getframe(2)
    while frame.f_back:
        frame = frame.f_back
        yield frame


def is_called_by_host(kwargs: dict[str, Any]) -> bool:
    if "cache" in kwargs:
        return True
    for frame in _frames():
        home = frame.f_globals.get("__name__") or ""
        if home.startswith(_HOST) or not (home.startswith(_PLUMBING) or frame.f_globals is globals()):
            return home.startswith(_HOST)
    return False


def _running_modules() -> Iterator[nn.Module]:
    return (frame.f_locals["self"] for frame in _frames() if frame.f_code is nn.Module._call_impl.__code__)


def owner_of(args: tuple[Any, ...]) -> Any:
    """The module whose forward was given these arguments. A closure is not passed it."""
    return args[0] if args and isinstance(args[0], nn.Module) else next(_running_modules(), None)


def config_of(module: Any) -> Any:
    """Its own, or that of the model in which it is running."""
    return next((it.config for it in (module, *_running_modules()) if hasattr(it, "config")), None)


def index_of(module: Any) -> int:
    """The place of a running layer or attention module in its decoder. Old constructors were not told it."""
    known = (it.layer_idx for it in module.modules() if getattr(it, "layer_idx", None) is not None)
    if (found := next(known, None)) is not None:
        return found
    stacks = (it for outer in _running_modules() for it in outer.children() if isinstance(it, nn.ModuleList))
    for stack in stacks:
        for index, layer in enumerate(stack):
            if module in layer.modules():
                module.layer_idx = index
                return index
    raise CompatError(f"This {type(module).__name__} is in no decoder's layers. Give it a `layer_idx`.")


def mark_migrated(forward: Any) -> None:
    """The bridge, if it is installed, must not translate this function's calls a second time."""
    forward._kvcompat_migrated = inspect.unwrap(forward)._kvcompat_migrated = True


def is_stock(value: Any) -> bool:
    return (getattr(value, "__module__", None) or "").startswith("transformers.")


def stock_class(module: Any) -> Any:
    """The class of a model family that this module is built on, or None."""
    return next((cls for cls in type(module).__mro__ if cls.__module__.startswith("transformers.models.")), None)


def is_model(module: Any) -> bool:
    return hasattr(type(module), "base_model_prefix")


def attention_in(module: Any) -> Any:
    """A layer's attention, or None if this is no layer."""
    children = getattr(module, "_modules", {})
    found = (children[name] for name in ("self_attn", "self_attention", "attention", "attn") if name in children)
    return None if is_model(module) else next(found, None)


def is_attention(module: Any) -> bool:
    return "Attention" in getattr(stock_class(module), "__name__", "") and attention_in(module) is None
