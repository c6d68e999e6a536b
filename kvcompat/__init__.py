"""Run KV-cache code that was written for an old transformers release, unchanged, on a later one."""

import importlib
from typing import TYPE_CHECKING, Any

from kvcompat.errors import CompatError, CompatWarning

if TYPE_CHECKING:
    from kvcompat.api import install, patch, uninstall, unpatch
    from kvcompat.caches.crop import crop
    from kvcompat.eviction.h2o import H2OCache
    from kvcompat.eviction.sink import SinkCache
    from kvcompat.report import explain

__all__ = [
    "CompatError",
    "CompatWarning",
    "H2OCache",
    "SinkCache",
    "crop",
    "explain",
    "install",
    "patch",
    "uninstall",
    "unpatch",
]
_HOMES = {"H2OCache": "eviction.h2o", "SinkCache": "eviction.sink", "crop": "caches.crop", "explain": "report"}


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that importing kvcompat imports neither torch nor transformers.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"kvcompat.{_HOMES.get(name, 'api')}"), name)


def __dir__() -> list[str]:
    return __all__
