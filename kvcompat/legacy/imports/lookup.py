"""What a removed name stands for on the host."""

import ast
import importlib
from contextlib import suppress
from types import FrameType
from typing import Any

from kvcompat.dating.callers import importer
from kvcompat.dating.probes import is_probe
from kvcompat.dating.register import date_of_frame
from kvcompat.history.names import Removed, removed_from
from kvcompat.host.version import RELEASE
from kvcompat.legacy.imports import rebuilt
from kvcompat.legacy.imports.placeholder import Placeholder, placeholder

ABSENT = object()

#: Each name is resolved once, so that it is the same object whichever module it is imported from.
resolved: dict[tuple[str, str], Any] = {}


def answer(module: str, name: str, frame: FrameType) -> Any:
    """What the code in this frame gets for a name that the module lacks."""
    removed = removed_from(module, RELEASE).get(name)
    if removed is None or (user := importer(frame)) is None:
        return ABSENT
    if not is_probe(user):
        return resolve(module, name)
    # Old code's probes find what they found then, if it works.
    if date_of_frame(user).last <= removed.last:
        return ABSENT if isinstance(value := resolve(module, name), Placeholder) else value
    return ABSENT


def resolve(module: str, name: str) -> Any:
    if (module, name) not in resolved:
        removed = removed_from(module, RELEASE)[name]
        value = _forwarded(removed)
        if value is ABSENT:
            value = rebuilt.find(module, name, ABSENT)
        resolved[module, name] = _stand_in(module, name, removed) if value is ABSENT else value
    return resolved[module, name]


def _forwarded(removed: Removed) -> Any:
    if removed.homes == ("=",):
        return ast.literal_eval(removed.called)
    for home in removed.homes:
        with suppress(ImportError, AttributeError):
            return getattr(importlib.import_module(home), removed.called)
        with suppress(ImportError):
            return importlib.import_module(removed.called if home == "import" else f"{home}.{removed.called}")
    return ABSENT


def _stand_in(module: str, name: str, removed: Removed) -> Any:
    """A re-export shares the fate of the definition."""
    home = next(iter(removed.homes), module)
    there = removed_from(home, RELEASE).get(removed.called)
    if there and home != module and there.last >= removed.last and module not in there.homes:
        return resolve(home, removed.called)
    return placeholder(module, name, removed.last)
