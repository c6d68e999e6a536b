"""What the bridge remembers about each model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

from kvcompat.caches import tuples
from kvcompat.dating.callers import as_current, caller_date, module_caller
from kvcompat.dating.dates import Date
from kvcompat.history.releases import Release
from kvcompat.host.compiler import constant_for_module
from kvcompat.patching import process

_ATTRIBUTE = "_kvcompat"


#: Every module that carries something of ours, so that `uninstall` can take it off.
touched: WeakSet[Any] = WeakSet()


@dataclass
class Bridged:
    """Lives on a bridged model's decoder, and so is copied and pickled with it."""

    written_for: Release | None = None
    is_legacy: bool = False  # as of its last call
    has_warned: bool = False
    #: Whether its attention may have links that say which old code it is.
    has_links: bool = True

    def __setstate__(self, state: dict[str, Any]) -> None:
        from kvcompat.api import install

        vars(self).update(state)
        install()  # the model may have been unpickled in a new process


def bridged(decoder: Any) -> Bridged | None:
    return vars(decoder).get(_ATTRIBUTE)


def bridge(decoder: Any) -> Bridged:
    touched.add(decoder)
    return vars(decoder).setdefault(_ATTRIBUTE, Bridged())


def unbridge(decoder: Any) -> None:
    vars(decoder).pop(_ATTRIBUTE, None)


def written_for(model: Any) -> Release | None:
    """As it was given to `patch`."""
    record = model.__dict__.get(_ATTRIBUTE)
    return record.written_for if record else None


def date_for(model: Any) -> Date:
    """The date of the code that is calling a model."""
    return caller_date(written_for(model))


def by_keyword(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Make a model's call. If the user's code has named the cache as only the host does, the call is current."""
    if "cache" in kwargs and module_caller():
        return as_current(function, *args, **kwargs | {"cache": tuples.revived(kwargs["cache"])})
    return function(*args, **kwargs)


def is_bridged(model: Any, date: Date) -> bool:
    """Whether a caller of that date has asked for more than the host gives, or needs it."""
    return date.is_old or date.is_stated or process.patches_all or _ATTRIBUTE in vars(model)


@constant_for_module
def is_bridged_for_caller(model: Any) -> bool:
    """The same for the present caller, whose date is not looked up if the model itself settles it."""
    return _ATTRIBUTE in vars(model) or is_bridged(model, date_for(model))
