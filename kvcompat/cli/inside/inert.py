"""What `import kvcompat` gives in the bare run of `verify`, so that a program that calls kvcompat itself runs bare."""

from __future__ import annotations

import contextlib
from typing import Any


class CompatError(RuntimeError):
    pass


class CompatWarning(UserWarning):
    pass


def install(written_for: Any = None) -> Any:
    return contextlib.nullcontext()


def uninstall() -> None:
    pass


def patch(model: Any, written_for: str | None = None) -> Any:
    return model


def unpatch(model: Any) -> Any:
    return model


def explain(model: Any) -> str:
    return f"{type(model).__name__}, run bare by kvcompat verify"


def __getattr__(name: str) -> Any:
    if name in ("SinkCache", "H2OCache", "crop"):
        raise CompatError(f"The old release runs bare, so it has no kvcompat.{name}. Verify the program's original.")
    raise AttributeError(f"module 'kvcompat' has no attribute {name!r}")
