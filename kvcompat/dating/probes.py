"""Tell code that needs a name from code that only asks whether it is there, and has a fallback that works today.

This reads bytecode, since a notebook cell or a `-c` script may have no source.
"""

import dis
import itertools
from collections.abc import Iterator
from functools import cache
from types import CodeType, FrameType
from typing import NamedTuple

from kvcompat.dating.bytecode import callee, step_at

_CATCH_IMPORTS = {"ImportError", "ModuleNotFoundError", "Exception", "BaseException"}
_CATCH_ATTRIBUTES = {"AttributeError"}
_NAME_LOADS = ("LOAD_NAME", "LOAD_GLOBAL")
_PREAMBLE = ("PUSH_EXC_INFO", "DUP_TOP", "EXTENDED_ARG")


_verdicts: dict[tuple[int, int], tuple[CodeType, bool]] = {}


def is_probe(frame: FrameType) -> bool:
    """Whether this frame's current look-up is `hasattr` or the like, or stands in a `try` that falls back."""
    place = id(frame.f_code), frame.f_lasti  # hashing the code itself would take longer than most look-ups
    if place not in _verdicts:
        _verdicts[place] = frame.f_code, _is_probe(frame)
    return _verdicts[place][1]


def _is_probe(frame: FrameType) -> bool:
    steps, place = step_at(frame)
    instructions, current = list(dis.get_instructions(frame.f_code)), steps[place]
    if current.name.startswith("IMPORT") or is_star_import(frame):
        return _falls_back(frame, instructions, _CATCH_IMPORTS)
    if current.name.startswith("CALL"):
        function = callee(steps, place)
        if function == "import_module":
            return _falls_back(frame, instructions, _CATCH_IMPORTS - {"Exception", "BaseException"})
        if function == "hasattr" or (function == "getattr" and current.value == 3):
            return True
    return _falls_back(frame, instructions, _CATCH_ATTRIBUTES)


def is_star_import(frame: FrameType) -> bool:
    current = next(step for step in dis.get_instructions(frame.f_code) if step.offset == frame.f_lasti)
    return "IMPORT_STAR" in current.opname + current.argrepr


def tried_offsets(code: CodeType) -> set[int]:
    """Of the instructions that stand in a `try` with an `except`, or in a `suppress`."""
    instructions = list(dis.get_instructions(code))

    @cache
    def catches(handler: int) -> bool:
        return _is_suppress(code, instructions, handler) or any(_clauses(instructions, handler))

    entries = _entries(code, instructions)
    tried = {it.offset for it in instructions if any(map(catches, _handlers(entries, it.offset)))}
    for handler in filter(catches, {entry.target for entry in entries}):  # and the fallbacks themselves
        ends = (it.offset for it in instructions if it.offset > handler and it.opname == "POP_EXCEPT")
        tried.update(range(handler, next(ends, handler)))
    return tried


def _is_suppress(code: CodeType, instructions: list[dis.Instruction], handler: int) -> bool:
    opening = [step.opname for step in instructions if step.offset >= handler][:2]
    return "WITH_EXCEPT_START" in opening and "suppress" in code.co_names


def _falls_back(frame: FrameType, instructions: list[dis.Instruction], errors: set[str]) -> bool:
    for offset in _handlers(_entries(frame.f_code, instructions), frame.f_lasti):
        if _is_suppress(frame.f_code, instructions, offset):
            return bool(errors.intersection(frame.f_code.co_names))
        for caught, body in _clauses(instructions, offset):
            if (caught or {"BaseException"}) & errors:
                ends = (step.opname for step in body if step.opname in ("RAISE_VARARGS", "POP_EXCEPT"))
                return next(ends, None) == "POP_EXCEPT"
    return False


class _Handler(NamedTuple):
    start: int
    end: int
    target: int


def _entries(code: CodeType, instructions: list[dis.Instruction]) -> list[_Handler]:
    """The spans that have a handler. Python 3.10 has no table of them, and there the innermost come first."""
    if (table := getattr(dis.Bytecode(code), "exception_entries", None)) is not None:
        return [_Handler(*entry[:3]) for entry in table]
    blocks = (step for step in reversed(instructions) if step.opname in ("SETUP_FINALLY", "SETUP_WITH"))
    return [_Handler(block.offset + 1, block.argval, block.argval) for block in blocks]


def _handlers(entries: list[_Handler], offset: int) -> Iterator[int]:
    """Where an exception at this offset would jump to, innermost first."""
    while entry := next((entry for entry in entries if entry.start <= offset < entry.end), None):
        yield (offset := entry.target)


def _clauses(instructions: list[dis.Instruction], offset: int) -> Iterator[tuple[set[str], list[dis.Instruction]]]:
    """The error names and the code of each `except` at this offset. A `finally` or a `with` has none."""
    while True:
        steps = [step for step in instructions if step.offset >= offset and step.opname not in _PREAMBLE]
        if steps[0].opname == "POP_TOP":  # a bare `except`
            yield set(), steps
            return
        test = list(itertools.takewhile(lambda step: step.opname.startswith(("LOAD_", "BUILD_TUPLE")), steps))
        rest = steps[len(test) :]
        if "EXC_MATCH" not in rest[0].opname:
            return
        yield {step.argval for step in test if step.opname in _NAME_LOADS}, rest
        offset = next(step.argval for step in rest if "JUMP" in step.opname)
