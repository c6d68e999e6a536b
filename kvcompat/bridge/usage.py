"""What a function's code says about itself. Nothing is called: attention such as H2O's keeps state."""

import dis
import inspect
import itertools
import re
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torch import nn

from kvcompat.host.cache import CACHE_KEYWORDS, find_keyword
from kvcompat.introspection import bytecode
from kvcompat.introspection.functions import code_objects, names_in, parameters_of, strings_in
from kvcompat.introspection.origin import is_library, users_function
from kvcompat.journal import journal
from kvcompat.legacy.attributes import own

# The first are a Cache's wherever they occur. Old code may have its own things named like the second.
_CACHE_ONLY_NAMES = {"get_usable_length", "get_seq_length"}
_CACHE_MEMBERS = {"update", "layers", "key_cache", "value_cache", "seen_tokens"}
_ANGLES = r"\b\w*(?:cos|sin)(?:_\w+|\d)?"
_DEEP_TABLE = re.compile(rf"{_ANGLES}(?:\.squeeze\(|\[(?:[^,\[\]]+,){{2}})|gather\({_ANGLES}")
_SLICED_MASK = re.compile(r"attention_mask\[")
_MASK_ROWS = re.compile(r"mask\[\s*:\s*,\s*:\s*,\s*cache_position")
_FLAT_TABLE = re.compile(rf"{_ANGLES}\[(?!\.\.\.|:,)")


def _references(function: FunctionType, module: nn.Module) -> Iterator[tuple[Any, Callable[[Any], None] | None]]:
    """What a function may call, each with the way to rebind it, where there is one."""
    names, scope = sorted(names_in(function)), function.__globals__
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents, partial(setattr, cell, "cell_contents")
        except ValueError:  # not assigned yet
            continue
    for index, default in enumerate(function.__defaults__ or ()):
        yield default, partial(_set_default, function, index)
    for name, default in (keywords := function.__kwdefaults__ or {}).items():
        yield default, partial(keywords.__setitem__, name)
    for name in ("forward", "_old_forward"):
        yield from (entry for entry in _bound_arguments(vars(module).get(name)) if entry[0] is not module)
    for name in names:
        if isinstance(scope.get(name), ModuleType):
            if not is_library(scope[name].__name__):
                yield from ((vars(scope[name]).get(member), None) for member in names)
        elif name in scope:
            yield scope[name], partial(scope.__setitem__, name)
        if name != "forward":
            yield own(module, name), partial(setattr, module, name)
        yield from ((vars(cls).get(name), None) for cls in type(module).__mro__)


def _set_default(function: FunctionType, index: int, value: Any) -> None:
    defaults = function.__defaults__ or ()
    function.__defaults__ = (*defaults[:index], value, *defaults[index + 1 :])


def _bound_arguments(target: Any) -> Iterator[tuple[Any, Callable[[Any], None]]]:
    """What a `partial` hands to the function, with the way to rebind each."""

    def rebind(index: int, value: Any) -> None:
        args = (*target.args[:index], value, *target.args[index + 1 :])
        target.__setstate__((target.func, args, target.keywords, vars(target)))

    if isinstance(target, partial):
        yield from ((value, partial(rebind, index)) for index, value in enumerate(target.args))
        yield from ((value, partial(target.keywords.__setitem__, name)) for name, value in target.keywords.items())


def _is_attention(function: FunctionType) -> bool:
    parameters = parameters_of(function)
    return "attention_mask" in parameters and find_keyword(parameters) is not None


def _enters(value: Any) -> FunctionType | None:
    """The user's function behind a reference. Of submodules, only those that are attention themselves count."""
    if isinstance(value, nn.Module):
        function = users_function(value.forward)
        return function if function and _is_attention(function) else None
    return users_function(value) if isinstance(value, FunctionType | MethodType | partial) else None


class Usage:
    """A module's forward, and the user's functions that it can reach."""

    def __init__(self, forward: FunctionType, module: nn.Module) -> None:
        self._forward, self.module = forward, module

    @cached_property
    def functions(self) -> list[FunctionType]:
        found = [self._forward]
        for function in found:
            for value, _ in _references(function, self.module):
                if (reached := _enters(value)) and reached not in found:
                    found.append(reached)
        return found

    def _all_references(self) -> Iterator[tuple[Any, Callable[[Any], None] | None]]:
        return itertools.chain.from_iterable(_references(function, self.module) for function in self.functions)

    def refresh(self) -> None:
        """Code that was imported or attached before `install` holds functions that know only the new signatures."""
        for value, rebind in self._all_references():
            if rebind and (current := journal.successor(value)):
                rebind(current)

    @cached_property
    def entry(self) -> FunctionType:
        """The function whose signature counts: past any wrappers that only pass their arguments on."""
        outer = self.functions[0]
        if find_keyword(parameters_of(outer)) or not outer.__code__.co_flags & inspect.CO_VARKEYWORDS:
            return outer
        return next(filter(_is_attention, self.functions), outer)

    @cached_property
    def parameters(self) -> frozenset[str]:
        return frozenset(parameters_of(self.entry))

    @property
    def takes_any_keyword(self) -> bool:
        return bool(self.entry.__code__.co_flags & inspect.CO_VARKEYWORDS)

    @cached_property
    def required(self) -> set[str]:
        return set(parameters_of(self.entry)[: self.entry.__code__.co_argcount - len(self.entry.__defaults__ or ())])

    @cached_property
    def read_keywords(self) -> set[str]:
        """What it may look up in `**kwargs`."""
        return strings_in(self.entry) if self.takes_any_keyword else set()

    @cached_property
    def cache_keywords(self) -> set[str]:
        """The names under which it looks for the cache."""
        return self.read_keywords.union(self.parameters).intersection(CACHE_KEYWORDS)

    @cached_property
    def names(self) -> set[str]:
        return set().union(*map(names_in, self.functions))

    @cached_property
    def _instructions(self) -> list[dis.Instruction]:
        codes = (code for function in self.functions for code in code_objects(function.__code__))
        return [instruction for code in codes for instruction in dis.get_instructions(code)]

    @cached_property
    def _after_cache(self) -> list[dis.Instruction]:
        """The instruction that follows each load of the cache."""
        return [
            following
            for load, following in itertools.pairwise(self._instructions)
            if bytecode.loaded(load) in self.cache_keywords
        ]

    @property
    def reads_pair(self) -> bool:
        """`past[0]`, or `k, v = past`."""
        reads = "LOAD_CONST", "LOAD_SMALL_INT", "UNPACK_SEQUENCE", "UNPACK_EX"
        return any(step.opname in reads and type(step.argval) is int for step in self._after_cache)

    @property
    def uses_cache_methods(self) -> bool:
        members = {step.argval for step in self._after_cache if step.opname in ("LOAD_ATTR", "LOAD_METHOD")}
        return bool(members & _CACHE_MEMBERS or self.names & _CACHE_ONLY_NAMES)

    @property
    def unpacks_three(self) -> bool:
        """`a, b, c = other(*args, **kwargs)`."""
        pairs = itertools.pairwise(self._instructions)
        return any((a.opname, b.opname, b.argval) == ("CALL_FUNCTION_EX", "UNPACK_SEQUENCE", 3) for a, b in pairs)

    @cached_property
    def _own_instructions(self) -> list[dis.Instruction]:
        return bytecode.instructions(self.entry.__code__)

    @cached_property
    def own_names(self) -> set[str]:
        """Those of `entry` alone, and its parameters."""
        return names_in(self.entry) | self.parameters

    @property
    def returned_sizes(self) -> set[int]:
        """Of the tuples that it spells out in a `return`."""
        pairs = itertools.pairwise(self._own_instructions)
        return {a.argval for a, b in pairs if (a.opname, b.opname) == ("BUILD_TUPLE", "RETURN_VALUE")}

    @property
    def unpacked_sizes(self) -> set[int]:
        """Of the results that it unpacks from calls with as many arguments as a module's."""
        pairs = itertools.pairwise(self._own_instructions)
        return {b.argval for a, b in pairs if b.opname == "UNPACK_SEQUENCE" and bytecode.is_long_call(a)}

    @property
    def keeps_first(self) -> bool:
        """Whether it takes item 0 of what such a call returned."""
        steps = self._own_instructions
        return any(
            bytecode.is_long_call(step) and bytecode.keeps_first(steps, index) for index, step in enumerate(steps)
        )

    @property
    def indexes_layer_results(self) -> bool | None:
        return bytecode.indexes_layer_results(self._own_instructions)

    @property
    def returns_cache(self) -> bool:
        steps = self._own_instructions
        ends = (index for index, step in enumerate(steps) if step.opname == "BUILD_TUPLE" and step.argval > 1)
        return any(bytecode.loaded(step) in self.cache_keywords for end in ends for step in steps[end - 2 : end])

    @cached_property
    def source(self) -> str:
        return "".join(map(_source, self.functions))

    @property
    def slices_mask(self) -> bool:
        return _SLICED_MASK.search(self.source) is not None

    @property
    def picks_mask_rows(self) -> bool:
        return _MASK_ROWS.search(self.source) is not None

    @property
    def is_migrated(self) -> bool:
        homes = (
            value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
            for value, _ in self._all_references()
        )
        return any(str(home).startswith("kvcompat.helpers") for home in homes)

    def delegates_to(self, stock_class: type) -> bool:
        """Whether it may call another forward, such as the stock one."""
        callables = (value for value, _ in self._all_references() if callable(value) and not isinstance(value, type))
        return "forward" in self.names or any(
            isinstance(value, stock_class) or getattr(value, "__name__", None) == "forward" for value in callables
        )

    @cached_property
    def flat_tables(self) -> bool | None:
        """Whether it indexes rotary tables as 2-D or as 4-D. None if it does neither."""
        if _DEEP_TABLE.search(self.source):
            return False
        return True if _FLAT_TABLE.search(self.source) else None


def _source(function: FunctionType) -> str:
    try:
        return re.sub(r"#.*", "", inspect.getsource(function.__code__))
    except OSError:  # it came from exec or a prompt
        return ""
