"""`auto_docstring` checks a signature against the host's arguments, which old files need not meet."""

import contextlib
import io
import sys
from typing import Any

from kvcompat.dating.origin import is_library
from kvcompat.host.loading import DOCSTRING_MODULE
from kvcompat.patching import journal


def install() -> None:
    if module := sys.modules.get(DOCSTRING_MODULE):
        for name in ("auto_class_docstring", "auto_method_docstring"):
            journal.wrap(module, name, _lenient)


def _lenient(original: Any) -> Any:
    def document(target: Any, *args: Any, **kwargs: Any) -> Any:
        if is_library(target.__module__):
            return original(target, *args, **kwargs)
        with contextlib.redirect_stdout(io.StringIO()), contextlib.suppress(KeyError, ValueError, AttributeError):
            return original(target, *args, **kwargs)
        return target

    return document
