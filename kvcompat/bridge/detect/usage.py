"""What a function's code says about itself. Nothing is called: attention such as H2O's keeps state."""

import inspect
import itertools
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torch import nn

from kvcompat.dating import bytecode
from kvcompat.dating.bytecode import (
    Instructions,
    alike_for_two,
    bound_to_keys,
    constants,
    indexes,
    is_subscript,
    loaded,
    steps_of,
    uses_of,
    with_aliases,
)
from kvcompat.dating.functions import attributes_in, code_objects, globals_in, names_in, parameters_of, strings_in
from kvcompat.dating.origin import is_library, users_function
from kvcompat.host.cache import CACHE_KEYWORDS, find_keyword
from kvcompat.host.modules import member_of
from kvcompat.patching import journal

# The first are a Cache's wherever they occur. Old code may have its own things named like the second.
_CACHE_ONLY_NAMES = {"get_usable_length", "get_seq_length"}
_CACHE_MEMBERS = {"update", "layers", "key_cache", "value_cache", "seen_tokens"}


def _references(function: FunctionType, module: Any) -> Iterator[tuple[Any, Callable[[Any], None] | None]]:
    """What a function may call, each with the way to rebind it, where there is one."""
    names, scope = sorted(attributes_in(function) | globals_in(function) | strings_in(function)), function.__globals__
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
        yield from (
            entry for entry in _bound_arguments(getattr(module, "__dict__", {}).get(name)) if entry[0] is not module
        )
    for name in names:
        if isinstance(scope.get(name), ModuleType):
            if not is_library(scope[name].__name__):
                yield from ((vars(scope[name]).get(member), None) for member in names)
        elif name in scope:
            yield scope[name], partial(scope.__setitem__, name)
        if name != "forward" and isinstance(module, nn.Module):
            yield member_of(module, name), partial(setattr, module, name)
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

    def __init__(self, forward: FunctionType, module: Any, ignores_plain_keyword: bool = False) -> None:
        """`module` is the forward's `self`. In old code, "cache" can only be a key of the code's own."""
        self._forward, self.module = forward, module
        self._ignored = {"cache"} if ignores_plain_keyword else set()

    @cached_property
    def functions(self) -> list[FunctionType]:
        found: list[FunctionType] = [self._forward]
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
        return strings_in(self.entry) - self._ignored if self.takes_any_keyword else set()

    @cached_property
    def cache_keywords(self) -> set[str]:
        """The names under which it looks for the cache."""
        return self.read_keywords.union(self.parameters).intersection(CACHE_KEYWORDS)

    @cached_property
    def names(self) -> set[str]:
        return set().union(*map(names_in, self.functions))

    @cached_property
    def _bodies(self) -> list[Instructions]:
        return [steps_of(code) for function in self.functions for code in code_objects(function.__code__)]

    @cached_property
    def _cache_uses(self) -> list[tuple[Instructions, int]]:
        """Each place where the cache is loaded, from its parameter or from a variable that was given it."""
        found: list[tuple[Instructions, int]] = []
        for function in self.functions:
            parameters = self.cache_keywords.intersection(parameters_of(function))
            for steps in map(steps_of, code_objects(function.__code__)):
                variables = with_aliases(steps, parameters | bound_to_keys(steps, self.cache_keywords))
                found += [(steps, place) for place in uses_of(steps, variables)]
        return found

    @property
    def reads_pair(self) -> bool:
        """`past[0]`, or `k, v = past`."""
        reads = "LOAD_CONST", "UNPACK_SEQUENCE", "UNPACK_EX"
        following = (steps[place + 1] for steps, place in self._cache_uses)
        return any(step.name in reads and type(step.value) is int for step in following)

    @property
    def uses_cache_methods(self) -> bool:
        members = {steps[place + 1].value for steps, place in self._cache_uses if steps[place + 1].name == "LOAD_ATTR"}
        return bool(members & _CACHE_MEMBERS or self.names & _CACHE_ONLY_NAMES)

    @property
    def unpacks_three(self) -> bool:
        """`a, b, c = other(*args, **kwargs)`."""
        pairs = (pair for steps in self._bodies for pair in itertools.pairwise(steps))
        return any((a.name, b.name, b.value) == ("CALL_FUNCTION_EX", "UNPACK_SEQUENCE", 3) for a, b in pairs)

    @cached_property
    def _own_steps(self) -> Instructions:
        return steps_of(self.entry.__code__)

    @cached_property
    def own_names(self) -> set[str]:
        """Those of `entry` alone, and its parameters."""
        return names_in(self.entry) | self.parameters

    @property
    def returned_sizes(self) -> set[int]:
        """Of the tuples that it spells out in a `return`."""
        pairs = itertools.pairwise(self._own_steps)
        return {a.value for a, b in pairs if (a.name, b.name) == ("BUILD_TUPLE", "RETURN_VALUE")}

    @property
    def unpacked_sizes(self) -> set[int]:
        """Of the results that it unpacks from calls with as many arguments as a module's."""
        pairs = itertools.pairwise(self._own_steps)
        return {b.value for a, b in pairs if b.name == "UNPACK_SEQUENCE" and bytecode.is_long_call(a)}

    @property
    def keeps_first(self) -> bool:
        """Whether it takes item 0 of what such a call returned."""
        steps = self._own_steps
        return any(
            bytecode.is_long_call(step) and bytecode.keeps_first(steps, index) for index, step in enumerate(steps)
        )

    @property
    def indexes_layer_results(self) -> bool | None:
        return bytecode.indexes_layer_results(self._own_steps)

    @property
    def returns_cache(self) -> bool:
        steps = self._own_steps
        ends = (index for index, step in enumerate(steps) if step.name == "BUILD_TUPLE" and step.value > 1)
        places = {place for body, place in self._cache_uses if body is steps}
        return any(places.intersection(range(end - 2, end)) for end in ends)

    @cached_property
    def _mask_indexes(self) -> list[Instructions]:
        return [index for steps in self._bodies for index in indexes(steps, with_aliases(steps, {"attention_mask"}))]

    @property
    def slices_mask(self) -> bool:
        return bool(self._mask_indexes)

    @property
    def picks_mask_rows(self) -> bool:
        """`mask[:, :, cache_position, ...]`."""
        for index in self._mask_indexes:
            for place in uses_of(index, {"cache_position"}):
                if constants(index[:place]) == [None] * 4 and index[place + 1].name in ("LOAD_CONST", "BUILD_TUPLE"):
                    return constants(index[place + 1 : place + 2])[:1] in ([], [None])
        return False

    @property
    def is_migrated(self) -> bool:
        homes = (
            value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
            for value, _ in self._all_references()
        )
        is_decorated = hasattr(self.functions[0], "_kvcompat_migrated")
        return is_decorated or any(str(home).startswith("kvcompat.helpers") for home in homes)

    def delegates_to(self, stock_class: type) -> bool:
        """Whether it may call another forward, such as the stock one."""
        callables = (value for value, _ in self._all_references() if callable(value) and not isinstance(value, type))
        return "forward" in self.names or any(
            isinstance(value, stock_class) or getattr(value, "__name__", None) == "forward" for value in callables
        )

    @cached_property
    def flat_tables(self) -> bool | None:
        """Whether it indexes rotary tables as 2-D or as 4-D. None if it does neither."""
        treatments = [treatment for steps in self._bodies for treatment in alike_for_two(steps)]
        if any(steps[0][:2] == ("LOAD_ATTR", "squeeze") for steps in treatments):
            return False
        return (
            True
            if any(len(steps) == 2 and loaded(steps[0]) and is_subscript(steps[1]) for steps in treatments)
            else None
        )
