"""What user code has put where an old release's forward would have used it.

The family's history says which names each release used, so nothing is listed here. A patch that the host would pass
over makes the model run as on the old release. `effects` then sees whether it really was used.
"""

from collections.abc import Iterator
from functools import cache
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import nn

from kvcompat.bridge import state
from kvcompat.bridge.detect.convention import stock_release
from kvcompat.bridge.families import Family
from kvcompat.dating.dates import UNDATED, Date
from kvcompat.dating.origin import users_classes, users_function
from kvcompat.dating.register import date_of_function
from kvcompat.errors import CompatError
from kvcompat.history.outline.facts import DROPOUT
from kvcompat.history.outline.uses import BACKENDS, Use
from kvcompat.history.releases import Release, before, spell
from kvcompat.host.modules import KEPT, config_of
from kvcompat.host.version import RELEASE, VERSION
from kvcompat.legacy.attributes import Restored


class Patch(NamedTuple):
    role: str
    #: `.x` is an attribute, and `x` a global of the modeling module.
    name: str
    #: The code that a use of it runs. A plain value has none.
    codes: frozenset[CodeType]
    #: A release that it may be for, and how that one used it.
    release: Release
    use: Use
    #: Whether the host's own forward would pass it over.
    is_lost: bool
    is_dated: bool

    def refusal(self, family: Family) -> CompatError:
        where = (
            f"{family.facts[self.role]}{self.name}" if self.name[0] == "." else f"modeling_{family.name}.{self.name}"
        )
        return CompatError(
            f"{where} was replaced, edited or hooked. transformers {spell(self.release)} would have used it, and on "
            f"{VERSION} this call did not. Make the change inside a forward of your own, or run the code on "
            f"{spell(self.release)}."
        )


class _Names(NamedTuple):
    """Those that a role's forward has used under one backend, on any release up to the host."""

    globals: frozenset[str]
    attributes: frozenset[str]
    #: The attributes that the host's does not use.
    lost: frozenset[str]


def _use(facts: dict[str, str], role: str, name: str, backend: str) -> Use:
    column = BACKENDS.index(backend) if backend in BACKENDS else 2 if "flash" in backend else 1
    return Use(facts.get(f"{role}>{name}", "---")[column])


def _may_be_lost(family: Family, role: str, name: str, backend: str) -> bool:
    """Attention has several ways to attend, and the host may have left a dropout to only one of them."""
    use = _use(family.facts, role, name, backend)
    return use is Use.NEVER or (use is Use.MAYBE and family.facts.get(f"{role}{name}") == DROPOUT)


@cache
def names_used(family: Family, role: str, backend: str) -> _Names:
    known = [facts for release, facts in family.past.conventions.items() if release <= RELEASE]
    names = {key.partition(">")[2] for facts in known for key in facts if key.startswith(f"{role}>")}
    names = {name for name in names if any(_use(facts, role, name, backend) is not Use.NEVER for facts in known)}
    attributes = {name for name in names if name[0] == "." and not hasattr(nn.Module, name[1:])}
    lost = (name for name in attributes if _may_be_lost(family, role, name, backend))
    scope = (name for name in names if name[0] != ".")
    return _Names(frozenset(scope), frozenset(it[1:] for it in attributes), frozenset(it[1:] for it in lost))


def is_on_host(family: Family, role: str, name: str) -> bool:
    """Whether undated code may have meant the host's own member or global. No unused method counts."""
    return f"{role}{name}" in family.facts if name[0] == "." else f"{role}>{name}" in family.facts


def _functions(value: Any) -> list[FunctionType]:
    """The user's, which calling this may run."""
    if isinstance(value, type):
        candidates = [it for cls in users_classes(value) for it in vars(cls).values()]
    elif isinstance(value, nn.Module):
        candidates = [value.forward, *value._forward_pre_hooks.values(), *value._forward_hooks.values()]
    else:
        candidates = [value]
    unwrapped = (getattr(it, "__func__", it) if type(it) in (staticmethod, classmethod) else it for it in candidates)
    return [function for it in unwrapped if callable(it) and (function := users_function(it))]


def _own_members(module: Any, names: frozenset[str]) -> Iterator[tuple[str, Any]]:
    members = vars(module)
    for store in (members, members["_modules"], members["_buffers"]):
        if not names.isdisjoint(store):
            yield from ((name, store[name]) for name in names.intersection(store))
    for key, lent in members[KEPT].items() if KEPT in members else ():
        if isinstance(lent, nn.Module):
            yield from ((name, lent) for name in names & ({"rotary_emb", "maybe_rotary"} if "otary" in key else {key}))


def _is_changed(family: Family, role: str, module: Any, name: str, value: Any) -> bool:
    """For a plain value. One that the host sets by a rule that is not known counts as stock."""
    setting, restored = family.facts.get(f"{role}.{name}"), getattr(type(module), name, None)
    try:
        if setting is not None:
            stock = getattr(config_of(module), setting[7:]) if setting.startswith("config.") else value
        elif isinstance(restored, Restored) and not restored.in_old_calls_only:
            stock = restored.compute(module)
        else:
            return True
    except AttributeError:
        return False
    if isinstance(value, torch.Tensor) or isinstance(stock, torch.Tensor):
        return value is not stock and not torch.equal(*(torch.as_tensor(it).cpu().float() for it in (value, stock)))
    return bool(value != stock)


def _differences(
    family: Family, role: str, modules: list[Any], backend: str, is_dated: bool
) -> Iterator[tuple[str, list[FunctionType]]]:
    names, scope = names_used(family, role, backend), vars(family.modeling)
    for name in names.globals.intersection(scope):
        if functions := _functions(scope[name]):
            yield name, functions
    for cls in {base for kind in set(map(type, modules)) for base in kind.__mro__ if issubclass(base, nn.Module)}:
        for name in names.attributes.intersection(vars(cls)):
            if functions := _functions(vars(cls)[name]):
                yield f".{name}", functions
    for module in modules:
        for name, value in _own_members(module, names.lost):
            if functions := _functions(value):
                yield f".{name}", functions
            elif is_dated and not callable(value) and _is_changed(family, role, module, name, value):
                yield f".{name}", []


def find(
    family: Family,
    owners: dict[str, list[Any]],
    backend: str,
    date: Date,
    patched: Release | None,
    near: Release | None,
) -> list[Patch]:
    """`owners` has the modules of each role that run their stock forward. `near` is the release of other old code."""
    found = {}
    for role, modules in owners.items():
        for name, functions in _differences(family, role, modules, backend, date.is_old) if modules else ():
            own = date_of_function(functions[0], patched) if functions else date
            dated = own if own.is_old or not date.is_old else date
            on_host = is_on_host(family, role, name)
            if (dated.is_old or near or (not on_host and _may_be_lost(family, role, name, backend))) and (
                release := _release(family, role, name, backend, dated, near)
            ):
                use = _use(family.past.conventions_at(release), role, name, backend)
                is_lost = _may_be_lost(family, role, name, backend) and (dated.is_old or not on_host)
                codes = frozenset(function.__code__ for function in functions)
                found[role, name, codes] = Patch(role, name, codes, release, use, is_lost, dated.is_old)
    return list(found.values())


def _release(family: Family, role: str, name: str, backend: str, date: Date, near: Release | None) -> Release | None:
    """One within the date that used the name, or None if the old release would have passed it over too."""
    ends = (before(release) for release in family.past.conventions)
    for release in (near, stock_release(family, date), date.last, *sorted(ends, reverse=True)):
        is_possible = release and date.first <= release <= min(date.last, RELEASE)
        if is_possible and _use(family.past.conventions_at(release), role, name, backend) is not Use.NEVER:  # type: ignore[arg-type]
            return release
    return None


def refuse_lost_in_loss(family: Family, head: Any, decoder: Any) -> None:
    """For a call with labels. Nothing stands in for a head's old forward, which computed the loss."""
    date = state.date_for(decoder)
    for patch in find(family, {"head": [head]}, "eager", date if date.is_old else UNDATED, None, None):
        if patch.is_lost and patch.is_dated:
            raise patch.refusal(family)
