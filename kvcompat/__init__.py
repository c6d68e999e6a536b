"""Run KV-cache code that was written for an old transformers release, unchanged, on a later one."""

import importlib
from typing import TYPE_CHECKING, Any

from kvcompat.errors import CompatError, CompatWarning

if TYPE_CHECKING:
    from kvcompat.api import install, patch, uninstall, unpatch
    from kvcompat.report import explain

__all__ = ["CompatError", "CompatWarning", "explain", "install", "patch", "uninstall", "unpatch"]


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that importing kvcompat imports neither torch nor transformers.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("kvcompat.report" if name == "explain" else "kvcompat.api"), name)


def __dir__() -> list[str]:
    return __all__
