"""What `import kvcompat` gives on the old release, so that a program that calls kvcompat itself runs bare there."""

from __future__ import annotations

import contextlib
import importlib
from typing import Any


class CompatError(RuntimeError):
    pass


class CompatWarning(UserWarning):
    pass


def install(written_for: Any = None, *, emulate_flash_attn: bool = False) -> Any:
    if emulate_flash_attn:
        importlib.import_module("kvcompat.legacy.flash_attn.install").install()
    return contextlib.nullcontext()


def uninstall() -> None:
    pass


def patch(model: Any, written_for: str | None = None) -> Any:
    return model


def unpatch(model: Any) -> Any:
    return model


def explain(model: Any) -> str:
    return f"{type(model).__name__}, run bare on the old release"


def __getattr__(name: str) -> Any:
    if name in ("SinkCache", "H2OCache", "crop"):
        raise CompatError(f"The old release runs bare, so it has no kvcompat.{name}. Run the program's original.")
    raise AttributeError(f"module 'kvcompat' has no attribute {name!r}")
