"""Seeing what no wrapper can see without changing the model: calls of `forward` and of layers, and the user's code."""

from __future__ import annotations

import atexit
import inspect
import os
import sys
import threading
import weakref
from enum import Enum, auto
from types import FrameType
from typing import Any, Callable, Optional

from torch import Tensor, nn
from transformers import PreTrainedModel

from .calls import by_name

# The two runs have other versions of these, or only one run has them.
_LIBRARIES = frozenset(
    ("accelerate", "datasets", "huggingface_hub", "kernels", "kvcompat", "peft", "safetensors", "torch", "transformers")
)
_WAYS_IN = frozenset(("forward", "__call__", "_wrapped_call_impl", "_call_impl"))
_PYTHON = os.path.join(os.path.dirname(os.__file__), "")

#: Told what the frame returned, and the name of what it raised.
Ending = Callable[[Any, Optional[str]], None]


class Origin(Enum):
    LIBRARY = auto()
    INSTALLED = auto()  # it may hold a patch, or be a dependency of only one release
    PROJECT = auto()


class Tracer:
    """Python calls it as each function starts. It reports to a `Recorder`."""

    def __init__(self, recorder: Any) -> None:
        self._recorder, self._thread = recorder, recorder.thread
        self._origins: dict[str | None, Origin] = {}
        self._models: weakref.WeakSet[Any] = weakref.WeakSet()
        self._parts: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()

    def start(self) -> None:
        threading.settrace(self._trace)
        sys.settrace(self._trace)
        atexit.register(sys.settrace, None)  # Python is about to take apart the modules that it needs

    def is_displaced(self) -> bool:
        """Whether the program has its own tracer in this thread. An older thread has none, and gets this one."""
        if sys.gettrace() is None:
            sys.settrace(self._trace)
        return sys.gettrace() != self._trace

    def _trace(self, frame: FrameType, event: str, argument: Any) -> Any:
        code, ending = frame.f_code, None
        origin = self._origins.get(frame.f_globals.get("__name__")) or self._origin(frame)
        if self._thread.call is None and (code.co_name in _WAYS_IN or code.co_flags & inspect.CO_VARKEYWORDS):
            ending = self._entering(frame)
        if origin is not Origin.LIBRARY and _is_function(frame):
            ending = self._users(frame, origin) or ending
        return ending and _until_return(frame, ending)

    def _origin(self, frame: FrameType) -> Origin:
        name, file = frame.f_globals.get("__name__"), frame.f_globals.get("__file__") or frame.f_code.co_filename
        if name not in self._origins:
            self._origins[name] = _origin_of(name or "", str(file))
        return self._origins[name]

    def _users(self, frame: FrameType, origin: Origin) -> Ending | None:
        given = _positional(frame) if self._thread.call or self._thread.generations else []
        keywords = _keywords(frame).values() if given or self._thread.call else ()
        is_patch = any(isinstance(value, (Tensor, nn.Module)) for value in (*(it for _, it in given), *keywords))
        if is_patch or (origin is Origin.PROJECT and not frame.f_code.co_filename.startswith("<")):
            self._recorder.note_function(frame.f_code, is_patch)
        return self._recorder.begin_hook(frame.f_code, given) if is_patch else None

    def _entering(self, frame: FrameType) -> Ending | None:
        given, code = _positional(frame), frame.f_code
        module: Any = given[0][1] if given else None
        if not issubclass(type(module), nn.Module):
            return None
        if isinstance(module, PreTrainedModel):
            self._models.add(module)  # from its constructor on
        if code.co_name not in _WAYS_IN and not _is_running(type(module).forward, frame):
            return None
        if isinstance(module, PreTrainedModel):
            if code.co_name in _WAYS_IN - {"forward"}:
                return None  # `around_model_calls` sees these, in every thread
            named, others = dict(given[1 : code.co_argcount]), [it for _, it in given[max(1, code.co_argcount) :]]
            return self._recorder.begin(module, {**by_name(module, others), **named, **_keywords(frame)})
        return self._recorder.begin_layer(module) if self._has_users_caller(frame) and self._is_part(module) else None

    def _has_users_caller(self, frame: FrameType) -> bool:
        while frame.f_back and self._origin(frame.f_back) is Origin.LIBRARY:
            frame = frame.f_back
            if frame.f_code.co_name not in _WAYS_IN and not frame.f_code.co_flags & inspect.CO_VARKEYWORDS:
                return False
        return True

    def _is_part(self, module: Any) -> bool:
        """Of a model, and with weights: migrated code calls a rotary embedding where the original did not."""
        if module not in self._parts:
            is_stock = any(base.__module__.startswith("transformers.") for base in type(module).__mro__)
            self._parts[module] = (
                next(module.parameters(), None) is not None
                and not any(isinstance(inner, PreTrainedModel) for inner in module.modules())
                and (is_stock or any(part is module for model in self._models for part in model.modules()))
            )
        return self._parts[module]


def _origin_of(name: str, file: str) -> Origin:
    if name.partition(".")[0] in _LIBRARIES or file.startswith("<frozen"):
        return Origin.LIBRARY
    homes = [entry for entry in sys.path if entry and file.startswith(os.path.join(entry, "")) and os.path.isdir(entry)]
    if homes and any(entry.endswith(".dist-info") for entry in os.listdir(max(homes, key=len))):
        return Origin.INSTALLED
    if file.startswith(_PYTHON):
        return Origin.LIBRARY
    return Origin.PROJECT


def _is_running(function: Any, frame: FrameType) -> bool:
    """All that one decorator wraps share their code, and differ in what they close over."""
    if getattr(function, "__code__", None) is not frame.f_code:
        return False
    return not hasattr(function, "__wrapped__") or any(it is function.__wrapped__ for it in frame.f_locals.values())


def _is_function(frame: FrameType) -> bool:
    """Not a module, a class body or a comprehension, which only some Pythons give a frame."""
    name = frame.f_code.co_name
    return bool(frame.f_code.co_flags & inspect.CO_NEWLOCALS) and (name == "<lambda>" or not name.startswith("<"))


def _positional(frame: FrameType) -> list[tuple[str, Any]]:
    """Each argument, with the name of the parameter that holds it."""
    code, scope = frame.f_code, frame.f_locals
    given = [(name, scope.get(name)) for name in code.co_varnames[: code.co_argcount]]
    if code.co_flags & inspect.CO_VARARGS:
        name = code.co_varnames[code.co_argcount + code.co_kwonlyargcount]
        given += [(name, value) for value in scope[name]] if type(scope.get(name)) is tuple else []
    return given


def _keywords(frame: FrameType) -> dict[str, Any]:
    code, scope = frame.f_code, frame.f_locals
    end = code.co_argcount + code.co_kwonlyargcount
    named = {name: scope.get(name) for name in code.co_varnames[code.co_argcount : end]}
    if code.co_flags & inspect.CO_VARKEYWORDS:
        others = scope.get(code.co_varnames[end + bool(code.co_flags & inspect.CO_VARARGS)])
        named.update(others if type(others) is dict else {})
    return named


def _until_return(frame: FrameType, ending: Ending) -> Any:
    raised = None

    def trace(frame: FrameType, event: str, argument: Any) -> Any:
        nonlocal raised
        if event == "exception":
            raised = argument[0].__name__
        elif event == "return":  # a frame that is left by an exception returns None
            ending(argument, raised if argument is None else None)
        return trace

    frame.f_trace_lines = False
    return trace
