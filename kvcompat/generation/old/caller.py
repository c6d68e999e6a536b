"""Who has called one of `generate`'s internals, and what it will do with the result."""

import dis
import sys
from types import FrameType

from kvcompat.legacy.caller import _file_has, is_library

# A file that says any of these was written for 5.3 or later.
_MODERN = r"""next_sequence_length|is_first_iteration|["']cache["']\]"""


def outside_caller() -> FrameType | None:
    """The frame that called into kvcompat, unless it is transformers' own."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__name__", "").startswith("kvcompat."):
        frame = frame.f_back
    return None if frame is None or is_library(frame.f_globals.get("__name__")) else frame


def old_caller() -> FrameType | None:
    frame = outside_caller()
    return None if frame is None or _file_has(frame.f_code.co_filename, _MODERN) else frame


def takes_second_item(frame: FrameType) -> bool:
    """`name, cache = call()`, or `call()[1]`."""
    steps = (step for step in dis.get_instructions(frame.f_code) if step.offset > frame.f_lasti)
    following = next(steps)
    if following.opname == "UNPACK_SEQUENCE":
        return following.argval == 2
    return following.argval in (1, -1) and next(steps).opname in ("BINARY_SUBSCR", "BINARY_OP")
