"""Compiled code as steps that read alike on every Python, and what those steps do with a value.

Variables are followed, never recognised by name.
"""

import dis
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any, NamedTuple

_LAYER_ARGUMENTS = 5  # more than `torch.arange` and its kin get
_SILENT = {"NOP", "RESUME", "EXTENDED_ARG", "TO_BOOL", "NOT_TAKEN", "PRECALL"}
_VARIABLE_LOADS = ("LOAD_FAST", "LOAD_DEREF", "LOAD_NAME", "LOAD_GLOBAL")
_ALIASES = {"LOAD_SMALL_INT": "LOAD_CONST", "LOAD_METHOD": "LOAD_ATTR"}


class Instruction(NamedTuple):
    name: str
    value: Any
    offset: int
    #: By how much it grows the stack.
    pushes: int = 0
    #: Of a call.
    keywords: tuple[str, ...] = ()


Instructions = Sequence[Instruction]


@lru_cache(maxsize=512)
def steps_of(code: CodeType) -> list[Instruction]:
    steps: list[Instruction] = []
    keywords, owed = (), 0
    for it in dis.get_instructions(code):
        name, pushes = _ALIASES.get(it.opname, it.opname), owed + dis.stack_effect(it.opcode, it.arg, jump=False)
        if name == "KW_NAMES":
            keywords = code.co_consts[it.arg or 0]
        elif name in _SILENT:
            owed = pushes
        elif "_FAST" in name and isinstance(it.argval, tuple):  # two in one, if they are on one line
            kinds = [kind for kind in name.split("_") if kind in ("LOAD", "STORE")]
            pairs = zip(kinds, it.argval, strict=True)
            steps += [
                Instruction(f"{kind}_FAST", value, it.offset, 1 if kind == "LOAD" else -1) for kind, value in pairs
            ]
        else:
            if name in ("CALL_KW", "CALL_FUNCTION_KW"):
                keywords, pushes = steps.pop().value, pushes + 1
            name = "BINARY_SUBSCR" if it.argrepr == "[]" and name == "BINARY_OP" else name
            steps.append(Instruction(name, it.argval, it.offset, pushes, keywords))
            keywords, owed = (), 0
    return steps


def step_at(frame: FrameType) -> tuple[Instructions, int]:
    """The steps of a frame's code, and the place of the one that it is waiting in."""
    steps = steps_of(frame.f_code)
    place = max(index for index, step in enumerate(steps) if step.offset <= frame.f_lasti)
    is_precall = dis.opname[frame.f_code.co_code[frame.f_lasti]] == "PRECALL"  # which may make the call by itself
    return steps, place + is_precall


def loaded(step: Instruction) -> Any:
    """The variable that a step loads, or None."""
    return step.value if step.name.startswith(_VARIABLE_LOADS) else None


def stored(step: Instruction) -> Any:
    return step.value if step.name in ("STORE_FAST", "STORE_DEREF", "STORE_NAME", "STORE_GLOBAL") else None


def is_subscript(step: Instruction) -> bool:
    return step.name == "BINARY_SUBSCR"


def is_long_call(step: Instruction, arguments: int = 3) -> bool:
    """Whether it has as many arguments as a layer's or an attention module's."""
    return step.name == "CALL_FUNCTION_EX" or (step.name.startswith("CALL") and (step.value or 0) >= arguments)


def callee(steps: Instructions, call: int) -> str:
    """The last name that was loaded before the first argument of a call."""
    arguments = 0
    for step in reversed(steps[:call]):
        if arguments < (steps[call].value or 0):
            arguments += step.pushes
        elif step.name.startswith("LOAD_"):
            return str(step.value)
    return ""


def uses_of(steps: Instructions, variables: Container[str]) -> list[int]:
    return [index for index, step in enumerate(steps) if loaded(step) in variables]


def with_aliases(steps: Instructions, variables: set[str]) -> set[str]:
    """Those too that are given the value of one of these."""
    return variables | {name for index in uses_of(steps, variables) if (name := stored(steps[index + 1]))}


def bound_to_keys(steps: Instructions, keys: Container[str]) -> set[str]:
    """The variables that are given `mapping[key]`, `mapping.get(key, ...)` or the like."""
    found = set()
    for place, step in enumerate(steps):
        if step.name == "LOAD_CONST" and isinstance(step.value, str) and step.value in keys:
            end = next(index for index in range(place + 1, len(steps)) if steps[index].name != "LOAD_CONST")
            if is_subscript(steps[end]) or steps[end].name.startswith("CALL"):
                found.add(stored(steps[end + 1]))
    return found - {None}


def alike_for_two(steps: Instructions) -> list[Instructions]:
    """The first two steps that are applied to each of several variables in turn, as they are to cosines and sines."""
    applied = defaultdict(set)
    for place, step in enumerate(steps):
        if step.name.startswith("LOAD_FAST"):
            applied[tuple(Instruction(it.name, it.value, 0) for it in steps[place + 1 : place + 3])].add(step.value)
    return [treatment for treatment, variables in applied.items() if len(variables) > 1]


def index_after(steps: Instructions, place: int) -> Instructions | None:
    """If the value of the step at `place` is subscripted, the steps that compute the index."""
    height = 0
    for end in range(place + 1, len(steps)):
        step = steps[end]
        if (is_subscript(step) and height == 1) or (step.name == "BINARY_SLICE" and height == 2):
            return steps[place + 1 : end]
        height += step.pushes
        if height < 1 or "JUMP" in step.name:
            break
    return None


def indexes(steps: Instructions, variables: Container[str]) -> Iterator[Instructions]:
    """Each index that is applied to one of these."""
    return filter(None, (index_after(steps, place) for place in uses_of(steps, variables)))


def constants(steps: Instructions) -> list[Any]:
    """With those of a slice, which later Pythons fold into one, spelled out."""
    values = (step.value for step in steps if step.name == "LOAD_CONST")
    return [part for it in values for part in ((it.start, it.stop) if isinstance(it, slice) else (it,))]


def _asks(steps: Instructions, uses: list[int]) -> bool:
    return any(step.value in ("isinstance", "is_tensor", "type") for index in uses for step in steps[index - 2 : index])


def _takes(steps: Instructions, place: int, *index: Any) -> bool:
    found = index_after(steps, place)
    return found is not None and not any(map(loaded, found)) and constants(found) == [*index]


def keeps_first(steps: Instructions, call: int) -> bool:
    """Whether the result of the step at `call` is unpacked, or only read as `result[0]` and `result[1:]`."""
    following = steps[call + 1]
    if following.name.startswith("UNPACK_") or _takes(steps, call, 0):
        return True
    uses = uses_of(steps, {variable}) if (variable := stored(following)) else []
    firsts = [_takes(steps, index, 0) for index in uses]
    return any(firsts) and all(first or _takes(steps, it, 1, None) for first, it in zip(firsts, uses, strict=True))


def indexes_layer_results(steps: Instructions) -> bool | None:
    """Whether a model's forward reads item 0 of what its layers return. None if it asks, or has no such call."""
    calls = [index for index, step in enumerate(steps) if is_long_call(step, _LAYER_ARGUMENTS)]
    uses = uses_of(steps, {stored(steps[index + 1]) for index in calls} - {None})
    if _asks(steps, uses) or not calls:
        return None
    return any(_takes(steps, index, 0) for index in (*calls, *uses))


def takes_tuple(caller: FrameType) -> bool:
    """`keeps_first`, for the call that this frame is waiting in."""
    return keeps_first(*step_at(caller))


def takes_second_item(caller: FrameType) -> bool:
    """`name, cache = call()`, or `call()[1]`."""
    steps, call = step_at(caller)
    return steps[call + 1][:2] == ("UNPACK_SEQUENCE", 2) or _takes(steps, call, 1) or _takes(steps, call, -1)


def unpacks(frame: FrameType, count: int) -> bool:
    """Whether the frame is assigning the items of a value to that many targets."""
    return tuple(frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 2]) == (dis.opmap["UNPACK_SEQUENCE"], count)


def needs_tensors(frame: FrameType) -> bool:
    """Whether the frame is in a loop whose body would fail on None, by taking an attribute or an item of it at once."""
    steps, place = step_at(frame)
    variable = stored(steps[place + 1]) if steps[place].name == "FOR_ITER" else None
    for index in range(place + 2, len(steps)) if variable else ():
        if "JUMP" in steps[index].name:
            break
        if loaded(steps[index]) == variable:
            return steps[index + 1].name == "LOAD_ATTR" or index_after(steps, index) is not None
    return False


@lru_cache(maxsize=256)
def reads_as_tuple(code: CodeType, parameter: str) -> bool:
    """Whether a function reads item 0 of a parameter, and neither asks what it has nor treats it as a tensor."""
    steps = steps_of(code)
    uses = uses_of(steps, {parameter})
    is_tensor = any(steps[index + 1].name == "LOAD_ATTR" for index in uses)
    return not (_asks(steps, uses) or is_tensor) and any(_takes(steps, index, 0) for index in uses)
