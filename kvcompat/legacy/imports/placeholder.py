"""A removed name that imports, and says what became of it when it is used."""

from abc import ABCMeta
from typing import Any, NoReturn

from kvcompat.errors import CompatError
from kvcompat.history.releases import Release, spell
from kvcompat.host.version import VERSION


def _refuse(cls: Any, *args: Any, **kwargs: Any) -> NoReturn:
    raise CompatError(cls._removal)


def _is_class_name(name: str) -> bool:
    return not (name.islower() or name.isupper())


class Placeholder(ABCMeta):
    """A class, so that annotations, `isinstance` and subclasses that are never built all work."""

    _removal: str
    __call__ = __getitem__ = __setitem__ = __iter__ = __contains__ = __add__ = __radd__ = __fspath__ = _refuse
    __lt__ = __gt__ = __le__ = __ge__ = __mul__ = __rmul__ = __int__ = __float__ = _refuse

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):  # typing, inspect and the like look for these
            raise AttributeError(f"{name}: {cls._removal}")
        _refuse(cls)

    def __setattr__(cls, name: str, value: Any) -> None:
        if "_removal" in vars(cls) and not name.startswith("_abc_") and name != "__abstractmethods__":
            _refuse(cls)  # a patch to a class that no model is made of would never run
        super().__setattr__(name, value)

    def __bool__(cls) -> bool:
        return _is_class_name(cls.__name__) or _refuse(cls)

    def __format__(cls, spec: str) -> str:
        return repr(cls) if _is_class_name(cls.__name__) else _refuse(cls)

    def __instancecheck__(cls, instance: Any) -> bool:
        if ".models." in cls.__module__ and type(instance).__module__ == cls.__module__:
            _refuse(cls)  # the search for such layers would pass over their successors
        return False


def placeholder(module: str, name: str, last: Release) -> Placeholder:
    removal = (
        f"{module}.{name} was last in transformers {spell(last)}, and kvcompat has no replacement for it on {VERSION}. "
        f'Stop using it, or install "transformers=={spell(last)}.*".'
    )
    return Placeholder(name, (), {"__module__": module, "_removal": removal})
