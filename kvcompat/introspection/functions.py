"""The parameters of a function, and the words in its code."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import CodeType, FunctionType, MethodType
from typing import Any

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
    return {**dict(zip(names, args, strict=False)), **kwargs}


def parameters_of(function: FunctionType | MethodType) -> tuple[str, ...]:
    """Those that its own code names, whatever signature `functools.wraps` has given it."""
    code = function.__code__
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]


def strings_in(function: FunctionType | MethodType) -> set[str]:
    return {value for value in function.__code__.co_consts if isinstance(value, str)}


def code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from code_objects(constant)


def names_in(function: FunctionType | MethodType) -> set[str]:
    """The globals, attributes, keywords and strings that a function spells out."""
    names: set[str] = set()
    for code in code_objects(function.__code__):
        constants = (item for value in code.co_consts for item in (value if isinstance(value, tuple) else (value,)))
        names.update(code.co_names, (item for item in constants if isinstance(item, str)))
    return names
