"""What code does with the result of a call: whether it expects a tuple where later releases give a tensor."""

import dis
from collections.abc import Sequence
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

Steps = Sequence[dis.Instruction]

_LAYER_ARGUMENTS = 5  # more than `torch.arange` and its kin get


def instructions(code: CodeType) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.opname not in ("PRECALL", "KW_NAMES", "EXTENDED_ARG")]


def is_long_call(step: dis.Instruction, arguments: int = 3) -> bool:
    """Whether it has as many arguments as a layer's or an attention module's."""
    return step.opname == "CALL_FUNCTION_EX" or (step.opname.startswith("CALL") and (step.arg or 0) >= arguments)


def loaded(step: dis.Instruction) -> Any:
    """The variable that an instruction loads last, or None."""
    if step.opname not in ("LOAD_DEREF", "LOAD_NAME", "LOAD_GLOBAL") and "LOAD_FAST" not in step.opname:
        return None
    return step.argval[-1] if isinstance(step.argval, tuple) else step.argval


def _stored(step: dis.Instruction) -> Any:
    if not step.opname.startswith("STORE_"):
        return None
    return step.argval[0] if isinstance(step.argval, tuple) else step.argval


def _asks(steps: Steps, uses: list[int]) -> bool:
    return any(steps[index - 1].argval in ("isinstance", "is_tensor", "type") for index in uses)


def _takes_first(steps: Steps) -> bool:
    is_zero = len(steps) > 1 and steps[0].opname in ("LOAD_CONST", "LOAD_SMALL_INT") and steps[0].argval == 0
    return is_zero and (steps[1].opname == "BINARY_SUBSCR" or steps[1].argrepr == "[]")


def _takes_rest(steps: Steps) -> bool:
    """`[1:]`, which later Pythons fold into one constant."""
    values = [step.argval for step in steps if step.opname in ("LOAD_CONST", "LOAD_SMALL_INT")]
    return values == [1, None] or values[:1] == [slice(1, None)]


def _uses(steps: Steps, variable: str) -> list[int]:
    return [index for index, step in enumerate(steps) if loaded(step) == variable]


def keeps_first(steps: Steps, call: int) -> bool:
    """Whether the result of the instruction at `call` is unpacked, or only read as `result[0]` and `result[1:]`."""
    following = steps[call + 1]
    if following.opname.startswith("UNPACK_") or _takes_first(steps[call + 1 : call + 3]):
        return True
    uses = _uses(steps, stored) if (stored := _stored(following)) else []
    reads = [steps[index + 1 : index + 3] for index in uses]
    return any(map(_takes_first, reads)) and all(_takes_first(read) or _takes_rest(read) for read in reads)


def indexes_layer_results(steps: Steps) -> bool | None:
    """Whether a model's forward reads item 0 of what its layers return. None if it asks, or has no such call."""
    calls = [index for index, step in enumerate(steps) if is_long_call(step, _LAYER_ARGUMENTS)]
    stored = {_stored(steps[index + 1]) for index in calls} - {None}
    uses = [index for variable in stored for index in _uses(steps, variable)]
    if _asks(steps, uses) or not calls:
        return None
    return any(_takes_first(steps[index + 1 : index + 3]) for index in (*calls, *uses))


@lru_cache(maxsize=256)
def _keeps_first_at(code: CodeType, offset: int) -> bool:
    steps = instructions(code)
    started = [index for index, step in enumerate(steps) if step.offset <= offset][-1]
    call = started if steps[started].opname.startswith("CALL") else started + 1
    return call + 1 < len(steps) and keeps_first(steps, call)


def takes_tuple(caller: FrameType) -> bool:
    """`keeps_first`, for the call that this frame is waiting in."""
    return _keeps_first_at(caller.f_code, caller.f_lasti)


@lru_cache(maxsize=256)
def indexes_output(hook: CodeType) -> bool:
    """Whether a forward hook reads `output[0]`, and neither asks what it has nor treats it as a tensor."""
    steps = instructions(hook)
    names = hook.co_varnames[: hook.co_argcount]
    outputs = [name for name in names if "out" in name or name == "o"] or names[-1:]
    uses = [index for name in outputs for index in _uses(steps, name)]
    is_tensor = any(steps[index + 1].opname in ("LOAD_ATTR", "LOAD_METHOD") for index in uses)
    return not (_asks(steps, uses) or is_tensor) and any(_takes_first(steps[index + 1 : index + 3]) for index in uses)


def takes_second_item(frame: FrameType) -> bool:
    """`name, cache = call()`, or `call()[1]`."""
    steps = (step for step in dis.get_instructions(frame.f_code) if step.offset > frame.f_lasti)
    following = next(steps)
    if following.opname == "UNPACK_SEQUENCE":
        return following.argval == 2
    return following.argval in (1, -1) and next(steps).opname in ("BINARY_SUBSCR", "BINARY_OP")
