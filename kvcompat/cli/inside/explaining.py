"""`run --explain`. Every process notes what it bridges, and the first one prints it all as it exits."""

from __future__ import annotations

import atexit
import os
import sys
import tempfile
from collections.abc import Callable
from typing import Any

from .settings import Setting


def report_at_exit() -> None:
    if not Setting.NOTES.get():
        descriptor, path = tempfile.mkstemp(prefix="kvcompat-", suffix=".txt")
        os.close(descriptor)
        os.environ[Setting.NOTES.value] = path
        atexit.register(_report, path, os.getpid())


def _report(path: str, owner: int) -> None:
    if os.getpid() != owner:  # a forked child inherits this call
        return
    with open(path, encoding="utf-8") as file:
        reports = dict.fromkeys(filter(None, file.read().split("\0")))
    os.remove(path)
    sys.stdout.flush()
    for report in reports or ["no model was called, so no call was translated"]:
        print(f"kvcompat: {report}", file=sys.stderr)


def take_notes() -> None:
    """At the start of each sequence, since by the time of the exit a model may have been converted again, or freed."""
    from kvcompat.report import explain

    from .calls import around_model_calls, cache_among, stored_pairs

    path = Setting.NOTES.get()
    noted: set[str] = set()
    models: set[int] = set()

    def observe(model: Any, arguments: dict[str, Any], call: Callable[[], Any]) -> Any:
        if id(model) not in models or not stored_pairs(cache_among(arguments)):
            models.add(id(model))
            if (report := explain(model)) not in noted:
                noted.add(report)
                with open(path, "a", encoding="utf-8") as file:
                    file.write(report + "\0")
        return call()

    around_model_calls(observe)
