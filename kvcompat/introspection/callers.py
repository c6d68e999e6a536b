"""Who is asking. Old meanings go to old code only, and this is the one place that tells the two apart."""

import re
import sys
from types import FrameType
from typing import Any

from kvcompat.introspection.origin import file_has, is_library
from kvcompat.process import process
from kvcompat.release import Release

_OURS = ("kvcompat.",)
_AROUND_FORWARD = (
    *_OURS,
    "torch.nn.",
    "torch.utils._contextlib",
    "accelerate.hooks",
    "transformers.modeling_layers",
    "transformers.utils.",
)
_ACCESSORS = ("__get__", "__set__", "attr__", "attribute__")


def home(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or ""


def is_outside(frame: FrameType) -> bool:
    """Whether this is neither kvcompat's code, nor that of transformers or a library under it."""
    return not (is_library(home(frame)) or home(frame).startswith(_OURS))


def predates(frame: FrameType, change: Release, modern: str) -> bool:
    """Whether that code expects what held before `change`. A file in which the pattern `modern` occurs knows better."""
    if not is_outside(frame) or (process.written_for is not None and process.written_for >= change):
        return False
    code = frame.f_code  # its names stand in for a source that is not on file
    return not (file_has(code.co_filename, modern) or re.search(modern, " ".join(code.co_names)))


def _past(frame: FrameType, homes: tuple[str, ...]) -> FrameType:
    while frame.f_back and home(frame).startswith(homes):
        frame = frame.f_back
    return frame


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


def outside_caller() -> FrameType | None:
    """The frame that called into kvcompat, unless it is a library's."""
    frame = _past(sys._getframe(), _OURS)
    return frame if is_outside(frame) else None


def module_caller() -> FrameType | None:
    """For a forward: the user's frame that called the module. None if a library did, or checkpointing."""
    frame = _past(sys._getframe(), _AROUND_FORWARD)
    return frame if is_outside(frame) else None


def module_called_by_host() -> bool:
    """Whether a library has called the module. Unlike `module_caller`, this looks through checkpointing."""
    return is_library(home(_past(sys._getframe(), (*_OURS, "torch."))))


def importer(frame: FrameType) -> FrameType | None:
    """The user's frame that wants a name or a module, or None if a library does."""
    while frame.f_back and home(frame) in ("importlib", "importlib._bootstrap"):
        frame = frame.f_back
    return frame if is_outside(frame) and not home(frame).startswith("importlib.") else None
