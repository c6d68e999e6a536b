"""The attention subclasses for each backend."""

import sys
from typing import Any

from kvcompat import history
from kvcompat.dating.origin import is_users_class, users_function
from kvcompat.host.modules import backend_of
from kvcompat.host.structure import Structure
from kvcompat.legacy import flash
from kvcompat.legacy.calls import date_asking
from kvcompat.patching import journal

RESTORED = "_kvcompat_restored"


class _AlsoNamed(str):
    """A subclass's name. Code from before the subclasses finds attention by the name of their base, and still does.

    No plain string can serve: old code compares with the base's name and later code with the subclass's, in one
    process, and either would silently find nothing. So the comparison has to ask who is making it.
    """

    base: str
    __hash__ = str.__hash__

    def _stands_for(self, other: object) -> bool:
        if other != self.base:
            return False
        frame, change = sys._getframe(2), history.BACKEND_CLASSES.first
        date = date_asking(frame)
        # Undated code that does not look for the subclass too would find no attention at all.
        return date.is_before(change) or (date.may_be_before(change) and str(self) not in frame.f_code.co_consts)

    def __eq__(self, other: object) -> bool:
        return str(self) == other or self._stands_for(other)

    def __ne__(self, other: object) -> bool:
        return str(self) != other and not self._stands_for(other)

    def __contains__(self, other: Any) -> bool:
        return other in str(self) or self._stands_for(other)

    def __reduce__(self) -> Any:
        return str, (str(self),)


class Registry(dict[str, type]):
    """A restored `LLAMA_ATTENTION_CLASSES`, which the host's layers do not look at."""


class _Backend(type):
    """Stock attention counts as an instance of the class for the backend that its config names."""

    def __instancecheck__(cls, module: Any) -> bool:
        backend = vars(cls).get(RESTORED)
        if backend and type(module) is cls.__base__ and backend_of(getattr(module, "config", None)) == backend:
            return True
        return super().__instancecheck__(module)


def active_class(family: Structure, config: Any) -> Any:
    """The restored class for this config's backend, or None."""
    cls = vars(family.modeling).get(family.backend_names.get(backend_of(config), ""))
    return cls if cls is not None and RESTORED in vars(cls) else None


def is_patched(cls: type) -> bool:
    return any(users_function(member) for member in vars(cls).values() if callable(member))


def deactivate(module: Any) -> None:
    if RESTORED in vars(type(module)) and not is_patched(type(module)):
        module.__class__ = type(module).__base__


def registry(family: Structure) -> dict[str, Any]:
    return vars(family.modeling).get(family.ever("registry") or "", {})


def subclasses(family: Structure) -> dict[str, Any]:
    found = {backend: getattr(family.modeling, name, None) for backend, name in family.backend_names.items()}
    return {backend: cls for backend, cls in found.items() if isinstance(cls, type)}


def install(family: Structure) -> None:
    modeling, base = family.modeling, family.attention_class
    for backend, name in family.backend_names.items():
        journal.add(modeling, name, _Backend(name, (base,), {"__module__": modeling.__name__, RESTORED: backend}))
    for cls in subclasses(family).values():
        if not is_users_class(cls):
            _answer_to(cls, base.__name__)
    if listed := family.ever("registry"):
        journal.add(modeling, listed, Registry(eager=base, **subclasses(family)))
    if "flash_attention_2" in family.backend_names:
        flash.install_in(family)


def _answer_to(cls: type, base: str) -> None:
    name, alias = cls.__name__, _AlsoNamed(cls.__name__)
    alias.base = base
    cls.__name__ = alias
    journal.on_undo(lambda: setattr(cls, "__name__", name))
