"""What `install` changes for the caches that keep to a budget."""

import inspect
from collections.abc import Callable
from typing import Any

from kvcompat.bridge.families import FAMILIES
from kvcompat.bridge.step import takeover
from kvcompat.caches import early
from kvcompat.caches.sink import SinkCache
from kvcompat.dating.origin import users_method
from kvcompat.host.cache import HOST_SINK_CACHES, cache_utils
from kvcompat.host.compiler import is_compiling
from kvcompat.journal import journal
from kvcompat.legacy.exports import export


def apply() -> None:
    early.restore()
    for family in FAMILIES:
        for owner, name in family.mask_builders:
            if users_method(owner, name):
                continue
            if isinstance(inspect.getattr_static(owner, name), staticmethod):
                journal.set(owner, name, staticmethod(_skipped_in_takeover(getattr(owner, name))))
            else:
                journal.wrap(owner, name, _skipped_in_takeover)
    if not HOST_SINK_CACHES:
        export("SinkCache", SinkCache)
        if cache_utils:
            journal.set(cache_utils, "SinkCache", SinkCache)


def _skipped_in_takeover(original: Callable[..., Any]) -> Callable[..., Any]:
    def build(*args: Any, **kwargs: Any) -> Any:
        run: Any = None if is_compiling() else takeover.get()
        return original(*args, **kwargs) if run is None else run.mask

    return build
