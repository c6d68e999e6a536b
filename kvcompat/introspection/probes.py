"""Tell code that needs a name from code that only asks whether it is there, and has a fallback that works today.

This reads bytecode, since a notebook cell or a `-c` script may have no source.
"""

import dis
import itertools
from collections.abc import Iterator
from types import CodeType, FrameType

_CATCH_IMPORTS = {"ImportError", "ModuleNotFoundError", "Exception", "BaseException"}
_CATCH_ATTRIBUTES = {"AttributeError"}
_NAME_LOADS = ("LOAD_NAME", "LOAD_GLOBAL")
_PREAMBLE = ("PUSH_EXC_INFO", "DUP_TOP", "EXTENDED_ARG")


def is_probe(frame: FrameType) -> bool:
    """Whether this frame's current look-up is `hasattr` or the like, or stands in a `try` that falls back."""
    instructions = list(dis.get_instructions(frame.f_code))
    *before, current = (instruction for instruction in instructions if instruction.offset <= frame.f_lasti)
    if current.opname.startswith("IMPORT"):
        return _falls_back(frame, instructions, _CATCH_IMPORTS)
    if "CALL" in current.opname:
        called = (step.argval for step in reversed(before) if step.argval in ("getattr", "hasattr", "import_module"))
        function = next(called, None)
        if function == "import_module":
            return _falls_back(frame, instructions, _CATCH_IMPORTS - {"Exception", "BaseException"})
        if function != "getattr" or current.arg != 2:
            return True
    return _falls_back(frame, instructions, _CATCH_ATTRIBUTES)


def is_star_import(frame: FrameType) -> bool:
    current = next(step for step in dis.get_instructions(frame.f_code) if step.offset == frame.f_lasti)
    return "IMPORT_STAR" in current.opname + current.argrepr


def _falls_back(frame: FrameType, instructions: list[dis.Instruction], errors: set[str]) -> bool:
    for offset in _handlers(frame.f_code, instructions, frame.f_lasti):
        opening = [step.opname for step in instructions if step.offset >= offset][:2]
        if "WITH_EXCEPT_START" in opening and "suppress" in frame.f_code.co_names:
            return bool(errors.intersection(frame.f_code.co_names))
        for caught, body in _clauses(instructions, offset):
            if (caught or {"BaseException"}) & errors:
                ends = (step.opname for step in body if step.opname in ("RAISE_VARARGS", "POP_EXCEPT"))
                return next(ends, None) == "POP_EXCEPT"
    return False


def _handlers(code: CodeType, instructions: list[dis.Instruction], offset: int) -> Iterator[int]:
    """Where an exception at this offset would jump to, innermost first."""
    entries = getattr(dis.Bytecode(code), "exception_entries", None)
    if entries is None:  # Python 3.10
        blocks = (step for step in reversed(instructions) if step.opname in ("SETUP_FINALLY", "SETUP_WITH"))
        yield from (block.argval for block in blocks if block.offset < offset < block.argval)
        return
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
