"""The parameters of a function, and the words in its code."""

import builtins
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from kvcompat.dating.bytecode import steps_of

Method = Callable[..., Any]


def parameter_names(method: Callable[..., Any]) -> tuple[str, ...]:
    """Of a function that is taken from its class, without `self`."""
    return tuple(inspect.signature(method).parameters)[1:]


def takes_any_keyword(function: Callable[..., Any]) -> bool:
    return any(it.kind is it.VAR_KEYWORD for it in inspect.signature(function).parameters.values())


def accepted(function: Callable[..., Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Those of the keywords that a function can be given."""
    if takes_any_keyword(function):
        return kwargs
    return {name: kwargs[name] for name in inspect.signature(function).parameters if name in kwargs}


def named(names: Iterable[str], args: Iterable[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """A call's arguments, all by keyword."""
    values = tuple(args)  # up to torch 2.6, the tracer cannot follow a `zip` of unequal lengths
    return {**{name: values[place] for place, name in enumerate(tuple(names)[: len(values)])}, **kwargs}


def parameters_of(function: FunctionType | MethodType) -> tuple[str, ...]:
    """Those that its own code names, whatever signature `functools.wraps` has given it."""
    code = function.__code__
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]


def strings_in(function: Any) -> set[str]:
    """Those that it spells out, or reads from a constant of its module."""
    code, scope = function.__code__, function.__globals__
    values = (*code.co_consts, *(scope.get(name) for name in _globals_in(code)))
    return {value for value in values if isinstance(value, str)}


def _globals_in(code: CodeType) -> set[str]:
    return {step.value for step in steps_of(code) if step.name == "LOAD_GLOBAL"}


def code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from code_objects(constant)


def globals_in(function: FunctionType | MethodType) -> set[str]:
    return set().union(*map(_globals_in, code_objects(function.__code__)))


def attributes_in(function: FunctionType | MethodType) -> set[str]:
    steps = (step for code in code_objects(function.__code__) for step in steps_of(code))
    return {step.value for step in steps if step.name.endswith(("_ATTR", "IMPORT_FROM"))}


def names_in(function: Any) -> set[str]:
    """The attributes, keywords, strings, functions and classes that a function spells out. Never its variables."""
    names = attributes_in(function)
    for code in code_objects(function.__code__):
        constants = (item for value in code.co_consts for item in (value if isinstance(value, tuple) else (value,)))
        names.update(item for item in constants if isinstance(item, str))
    for name in globals_in(function):
        value = function.__globals__.get(name, getattr(builtins, name, None))
        if isinstance(value, str):
            names.add(value)
        elif isinstance(value, type | ModuleType) or inspect.isroutine(value):
            names.add(getattr(value, "__name__", name))
        elif name.startswith("ALL_") and value is not None:  # one of transformers' registries
            names.add(name)
    return names
