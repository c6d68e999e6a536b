"""Which module is asking. A frame says only that; the module's date says what it means."""

import inspect
import sys
from collections.abc import Callable
from contextvars import ContextVar
from types import FrameType
from typing import Any

from kvcompat.dating.dates import CURRENT, Date
from kvcompat.dating.origin import is_library, is_users_module
from kvcompat.dating.register import date_of_frame, register
from kvcompat.history.releases import Release

_OURS = ("kvcompat.",)
_SHARED_LAYERS = "transformers.modeling_layers"
_AROUND_FORWARD = (
    *_OURS,
    "torch.nn.",
    "torch.utils._contextlib",
    "accelerate.hooks",
    _SHARED_LAYERS,
    "transformers.utils.",
)
_ACCESSORS = ("__get__", "__set__", "attr__", "attribute__")
_WRAPPERS = ("forward", "generate", "__call__", "from_pretrained")

#: The user's frame whose present call is the host's to answer, whatever the date of its module.
_current_caller: ContextVar[FrameType | None] = ContextVar("current_caller", default=None)


def home(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or ""


def is_users_frame(frame: FrameType) -> bool:
    """Whether this is the user's code."""
    return is_users_module(frame.f_globals.get("__name__"))


def _past(frame: FrameType, homes: tuple[str, ...]) -> FrameType:
    while (name := frame.f_globals.get("__name__") or "").startswith(homes) and frame.f_back:
        if name == _SHARED_LAYERS and frame.f_code.co_name == "forward":  # of a head that every family shares
            break
        frame = frame.f_back
    return frame


def _next_user(frame: FrameType | None) -> FrameType | None:
    while frame is not None and not is_users_module(frame.f_globals.get("__name__")):
        frame = frame.f_back
    return frame


def _passes_on(frame: FrameType) -> bool:
    """Whether it is a wrapper such as peft's, which hands its caller's arguments in and the result back."""
    code = frame.f_code
    return bool(code.co_flags & inspect.CO_VARKEYWORDS) and (
        code.co_name in _WRAPPERS or bool(code.co_flags & inspect.CO_VARARGS)
    )


def caller_date(patched: Release | None = None) -> Date:
    """The date of the user's code that is waiting for this call, past any library such as a pipeline or a Trainer.

    `patched` is the `written_for` of the model that is being called.
    """
    frame, current = _next_user(sys._getframe(1)), _current_caller.get()
    while frame is not None:
        if frame is current:
            return CURRENT
        date = date_of_frame(frame, patched)
        if date.is_old or not _passes_on(frame):
            return date
        frame = _next_user(frame.f_back)
    return register.date_of(vars(sys.modules["__main__"]), None, patched)  # a thread that was started on a model


def is_step_of_generate() -> bool:
    """Whether what this call returns goes to a loop of `generate`, and not to the user's code."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not (is_users_frame(frame) and not _passes_on(frame)):
        if home(frame).startswith(("transformers.generation.", "kvcompat.generation.loop.")):
            return True
        frame = frame.f_back
    return False


def as_current(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Make a call in which `caller_date` is `CURRENT`, except for the user's code that it runs in turn."""
    token = _current_caller.set(_next_user(sys._getframe(1)))
    try:
        return function(*args, **kwargs)
    finally:
        _current_caller.reset(token)


# Each of these finds the frame that has asked for something, past those that only pass the request along.


def accessing_frame() -> FrameType:
    """For a descriptor or a method: the code that has read or set the attribute, or made the call."""
    return _past_accessors(sys._getframe(2))


def called_by_host() -> bool:
    """Whether `accessing_frame` is that of transformers, or of a library under it."""
    return is_library(home(_past_accessors(sys._getframe(2))))


def _past_accessors(frame: FrameType) -> FrameType:
    while frame.f_back and (frame.f_code.co_name.endswith(_ACCESSORS) or _is_config_update(frame)):
        frame = frame.f_back
    return frame


def _is_config_update(frame: FrameType) -> bool:
    return frame.f_code.co_name == "update" and home(frame) == "transformers.configuration_utils"


def asking_frame() -> FrameType:
    """For a method: its caller, past any override or container that has a method of the same name."""
    frame = sys._getframe(1)
    name = frame.f_code.co_name
    while frame.f_back and frame.f_code.co_name == name:
        frame = frame.f_back
    return frame


def passing_along(name: str, wrapper: Any) -> Any:
    """Makes `asking_frame` pass over a wrapper of the method of that name."""
    wrapper.__code__ = wrapper.__code__.replace(co_name=name)
    return wrapper


def users_caller() -> FrameType | None:
    """The frame that called into kvcompat, unless it is a library's."""
    frame = _past(sys._getframe(), _OURS)
    return frame if is_users_frame(frame) else None


def module_caller() -> FrameType | None:
    """For a forward: the user's frame that called the module. None if a library did, or checkpointing."""
    frame = _past(sys._getframe(), _AROUND_FORWARD)
    return frame if is_users_frame(frame) else None


def module_called_by_host() -> bool:
    """Whether a library has called the module. Unlike `module_caller`, this looks through checkpointing."""
    return is_library(home(_past(sys._getframe(), (*_OURS, "torch."))))


def importer(frame: FrameType) -> FrameType | None:
    """The user's frame that wants a name or a module, or None if a library does."""
    while frame.f_back and home(frame) in ("importlib", "importlib._bootstrap"):
        frame = frame.f_back
    return frame if is_users_frame(frame) else None
