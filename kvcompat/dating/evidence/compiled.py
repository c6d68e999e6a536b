"""Read the uses in code that has no source, such as a string given to `exec`. `syntax.py` has the rules."""

import inspect
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import Any

from kvcompat.dating.bytecode import Instruction, callee, is_subscript, loaded, steps_of
from kvcompat.dating.evidence.uses import PROBES, SETS_FLAGS, Reach, Uses
from kvcompat.dating.functions import code_objects
from kvcompat.dating.probes import tried_offsets


def read_code(roots: Iterable[CodeType]) -> Uses:
    roots = list(roots)
    reader = _CodeReader([code for root in roots for code in code_objects(root)])
    for root in roots:
        reader.read(root, Reach.IMPORTED)
    return reader.uses


def _imports(steps: list[Instruction]) -> Iterator[tuple[int, str]]:
    """The place and the dotted path of each name that is imported."""
    module = ""
    for index, step in enumerate(steps):
        if step.name == "IMPORT_NAME":
            module = "." * steps[index - 2].value + step.value
            if steps[index - 1].value is None:
                yield index, module
        elif step.name == "IMPORT_FROM" and not module.endswith(f".{step.value}"):
            yield index, f"{module}.{step.value}"


def _statement_starts(steps: list[Instruction]) -> list[int]:
    """For each step, where the expression that it is part of began."""
    starts = [0]
    for index, step in enumerate(steps):
        is_end = step.name.startswith(("STORE_", "POP_", "RETURN_", "RAISE_")) or "JUMP" in step.name
        starts.append(index + 1 if is_end else starts[-1])
    return starts


class _CodeReader:
    def __init__(self, codes: list[CodeType]) -> None:
        self.uses, self.steps = Uses(), {code: steps_of(code) for code in codes}
        self.sets_flags = any(not SETS_FLAGS.isdisjoint(code.co_names) for code in codes)
        self.imported: dict[Any, str] = {}
        for steps in self.steps.values():
            for index, path in _imports(steps):
                is_top = steps[index].name == "IMPORT_NAME" and steps[index + 1].name.startswith("STORE_")
                name = next((step.value for step in steps[index:] if step.name.startswith("STORE_")), None)
                self.imported[name] = path.partition(".")[0] if is_top else path

    def read(self, code: CodeType, reach: Reach) -> None:
        steps, uses = self.steps[code], self.uses
        is_function = bool(code.co_flags & inspect.CO_OPTIMIZED) and not code.co_name.endswith("comp>")
        is_class = not code.co_flags & inspect.CO_OPTIMIZED and code.co_name != "<module>"
        for parameter in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]:
            uses.define(f"{parameter}=")
        starts = _statement_starts(steps)
        reaches = self._reaches(code, starts, min(reach, Reach.CALLED) if is_function else reach)
        for index, path in _imports(steps):
            uses.add_import(path, reaches[index])
        read, path = set(), ""
        for index, (step, here) in enumerate(zip(steps, reaches, strict=True)):
            path = f"{path}.{step.value}" if path and step.name == "LOAD_ATTR" else self.imported.get(loaded(step), "")
            if step.name == "LOAD_ATTR":
                read.add(step.value)
                uses.add_import(path, here)
                self._attribute_read(steps, index, here)
                if path == "transformers.__version__":
                    end = next(end for end in range(index, len(steps)) if starts[end + 1] > index)
                    uses.add_version_test(it.value for it in steps[starts[index] : end])
            elif step.name == "STORE_ATTR" and step.value not in read:
                uses.define(f".{step.value}")
            elif step.name == "STORE_NAME" and is_class:
                uses.define(f".{step.value}")
                if steps[index - 1].name in ("BUILD_LIST", "LIST_EXTEND") and steps[index - 1].value:
                    uses.add_marker(f"{step.value}=[]", here)
            elif isinstance(step.value, CodeType):
                self.read(step.value, here)
            elif step.name == "LOAD_CONST" and isinstance(step.value, str):
                uses.add_string(step.value)
            elif step.keywords:
                uses.add_call(callee(steps, index), step.keywords, here)

    def _attribute_read(self, steps: list[Instruction], index: int, reach: Reach) -> None:
        name, (first, second, third, *_) = steps[index].value, [*steps[index + 1 : index + 4], *steps[-1:] * 3]
        self.uses.add_marker(f".{name}", reach)
        if first.name == "LOAD_ATTR":
            self.uses.add_marker(f".{name}.{first.value}", reach)
        elif is_subscript(second):
            self.uses.add_marker(f".{name}[{first.value}]", reach)
            self.uses.add_marker(f".{name}[].{third.value}", reach)

    def _reaches(self, code: CodeType, starts: list[int], reach: Reach) -> list[Reach]:
        steps, tried = self.steps[code], tried_offsets(code)
        reaches = [Reach.GUARDED if step.offset in tried else reach for step in steps]
        places = {step.offset: index for index, step in enumerate(steps)}
        for index, step in enumerate(steps):
            if "JUMP" in step.name and "_IF_" in step.name:
                inner = self._within(steps[starts[index] : index + 1])
                end = next(place for offset, place in places.items() if offset >= step.value)
                last = steps[end - 1]
                if last.name == "JUMP_FORWARD":  # over the `else`
                    end = next(place for offset, place in places.items() if offset >= last.value)
                elif inner is Reach.GUARDED and (end <= index or last.name.startswith(("RETURN_", "RAISE_", "JUMP_"))):
                    end = len(steps)
                reaches[index:end] = [min(it, inner) for it in reaches[index:end]]
        return reaches

    def _within(self, test: list[Instruction]) -> Reach:
        """The reach of what depends on a condition, whose last step is the jump."""
        values, kinds = [step.value for step in test], [step.name for step in test]
        if "__name__" in values and "__main__" in values:
            return Reach.CALLED
        if any(step.value in PROBES for step in test if isinstance(step.value, str)) or "transformers" in values:
            return Reach.GUARDED
        subject = next(filter(None, map(loaded, test)), None)
        path = self.imported.get(subject, "")
        if path and not path.startswith(("torch", "numpy")):
            return Reach.GUARDED
        is_data = "NONE" in kinds[-1] or "IS_OP" in kinds or any(map(is_subscript, test)) or subject == "len"
        calls_method = any(kind.startswith("CALL") for kind in kinds) and "LOAD_ATTR" in kinds
        return Reach.GUARDED if self.sets_flags and not (is_data or calls_method) else Reach.CONDITIONAL
