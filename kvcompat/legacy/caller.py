"""Who is asking. Old meanings go to old code only, and this is the one place that tells the two apart."""

import linecache
import re
import sys
from contextvars import ContextVar
from functools import lru_cache
from types import FrameType
from typing import Any, NamedTuple

import torch

from kvcompat.process import process
from kvcompat.release import Release

_LIBRARIES = ("transformers", "torch", "accelerate", "huggingface_hub", "kernels")
_AROUND_FORWARD = (
    "kvcompat.",
    "torch.nn.",
    "torch.utils._contextlib",
    "accelerate.hooks",
    "transformers.modeling_layers",
    "transformers.utils.",
)
_ACCESSORS = ("__get__", "__set__", "attr__", "attribute__")


class OldCall(NamedTuple):
    """A call of old code that is under way."""

    release: Release
    device: torch.device
    #: For results that the layers of one step can share.
    memo: dict[Any, Any]
    #: What `model.to(dtype)` has rounded the rotary frequencies to. Loading in that dtype leaves them float32.
    frequency_dtype: torch.dtype = torch.float32


old_call: ContextVar[OldCall | None] = ContextVar("old_call", default=None)


def is_library(module_name: str | None) -> bool:
    return (module_name or "").partition(".")[0] in _LIBRARIES


def _is_config_update(frame: FrameType) -> bool:
    return frame.f_code.co_name == "update" and frame.f_globals.get("__name__") == "transformers.configuration_utils"


def past_accessors(frame: FrameType) -> FrameType:
    """The first frame that is not merely passing an attribute access along."""
    while frame.f_back and (frame.f_code.co_name.endswith(_ACCESSORS) or _is_config_update(frame)):
        frame = frame.f_back
    return frame


def called_by_host() -> bool:
    """Whether transformers, or a library under it, called the function that asks."""
    return is_library(past_accessors(sys._getframe(2)).f_globals.get("__name__"))


def called_by_old_code(modern: str) -> bool:
    """Whether the caller is outside those libraries, in a file where the pattern `modern` does not occur."""
    frame = past_accessors(sys._getframe(2))
    if is_library(frame.f_globals.get("__name__")):
        return False
    code = frame.f_code
    return not (_file_has(code.co_filename, modern) or re.search(modern, " ".join(code.co_names)))


def asking_frame() -> FrameType:
    """The caller of the method that asks, past any override or container that passes the same call along."""
    frame = sys._getframe(1)
    name = frame.f_code.co_name
    while frame.f_back and frame.f_code.co_name == name:
        frame = frame.f_back
    return frame


def is_outside(frame: FrameType) -> bool:
    """Whether this is neither kvcompat's code, nor that of transformers or a library under it."""
    home = frame.f_globals.get("__name__", "")
    return not (is_library(home) or home.startswith("kvcompat."))


def predates(frame: FrameType, change: Release, modern: str) -> bool:
    """Whether that code expects what held before `change`. A file in which `modern` occurs knows better."""
    if not is_outside(frame) or (process.written_for is not None and process.written_for >= change):
        return False
    return not _file_has(frame.f_code.co_filename, modern)


def outside_caller() -> FrameType | None:
    """The frame that called into kvcompat, unless it is a library's."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("kvcompat."):
        frame = frame.f_back
    return frame if is_outside(frame) else None


def module_called_by_host() -> bool:
    """`called_by_host` for a module's call, which always arrives through torch."""
    frame = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("torch.", "kvcompat.")):
        frame = frame.f_back
    return is_library(frame.f_globals.get("__name__"))


def module_caller(frame: FrameType) -> FrameType | None:
    """The user's frame that called the module whose forward `frame` is. None if a library did, or checkpointing."""
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_AROUND_FORWARD):
        frame = frame.f_back
    return frame if is_outside(frame) else None


@lru_cache(maxsize=256)
def _file_has(filename: str, pattern: str) -> bool:
    return re.search(pattern, "".join(linecache.getlines(filename))) is not None
