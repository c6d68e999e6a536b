"""What one run of a hook was given, and what it made of that."""

from __future__ import annotations

import dis
import functools
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .sketches import sketch, sketches


def hook_arguments(given: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
    """Those after the module, if they are a hook's: a module, and then a tuple of its inputs."""
    for index, ((_, module), (_, inputs)) in enumerate(zip(given, given[1:])):
        if isinstance(module, torch.nn.Module) and type(inputs) is tuple:
            return given[index + 1 :]
    return []


class HookRun(TorchFunctionMode):
    def __init__(self, code: CodeType, mask: torch.Tensor | None) -> None:
        super().__init__()
        self._code, self._mask = code, mask
        self._given: dict[str, Any] = {}
        self._latest: torch.Tensor | None = None

    def begin(self, arguments: list[tuple[str, Any]]) -> None:
        """Only what its code names counts, since every release passes some things that the others do not."""
        mentioned = _mentioned(self._code)
        try:
            for index, (name, value) in enumerate(arguments):
                if name in mentioned:
                    path = f"{name}[{index}]" if [it for it, _ in arguments].count(name) > 1 else name
                    self._given.update(sketches(value, path, self._mask, mentioned))
        finally:
            self.__enter__()

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self._latest = result
        return result

    def end(self, result: Any) -> dict[str, Any]:
        self.__exit__(None, None, None)
        return {
            "name": self._code.co_name,
            "given": self._given,
            "computed": None if self._latest is None else sketch(self._latest, self._mask),
            "replaces": result is not None,
        }


@functools.lru_cache(maxsize=None)
def _mentioned(code: CodeType) -> set[Any]:
    """Its variables, attributes and constants."""
    operands = (it.argval for it in dis.get_instructions(code) if it.opname.startswith(("LOAD_", "STORE_FAST_LOAD")))
    return {part for it in operands for part in (it if type(it) is tuple else [it]) if type(part) in (str, int)}
