"""What the command tells the program's processes. It travels in the environment, so children inherit it."""

from __future__ import annotations

import functools
import os
import sys
from enum import Enum

TYPE_CHECKING = False  # importing typing would slow the start of every child
if TYPE_CHECKING:
    from collections.abc import Mapping
    from typing import Any

STARTUP = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "startup")


class Setting(Enum):
    BRIDGE = "_KVCOMPAT_BRIDGE"
    WRITTEN_FOR = "_KVCOMPAT_WRITTEN_FOR"  # as JSON, a list of arguments for `install`
    PROJECT = "_KVCOMPAT_PROJECT"  # likewise, the folders from which the program's pin is found
    FLASH = "_KVCOMPAT_FLASH"  # flash_attn is emulated
    EXPLAIN = "_KVCOMPAT_EXPLAIN"
    NOTES = "_KVCOMPAT_NOTES"  # the file that collects what --explain will print
    RECORD = "_KVCOMPAT_RECORD"  # the folder for recordings
    FLOAT32 = "_KVCOMPAT_FLOAT32"  # half precision is not used, whatever the program asks for
    INERT = "_KVCOMPAT_INERT"  # the program's own calls of kvcompat do nothing
    PACKAGES = "_KVCOMPAT_PACKAGES"  # a folder of packages that hide the installed ones
    PACKAGES_FOR = "_KVCOMPAT_PACKAGES_FOR"  # the Python that they were built for
    HIDDEN = "_KVCOMPAT_HIDDEN"  # an installed package that they must not see
    ORIGINAL = "_KVCOMPAT_ORIGINAL"  # imports from this folder...
    MIGRATED = "_KVCOMPAT_MIGRATED"  # ...come from this one

    def get(self) -> str:
        return os.environ.get(self.value, "")


def with_settings(environment: Mapping[str, str], settings: Mapping[Setting, str]) -> dict[str, str]:
    """An environment in which Python starts with exactly these settings."""
    ours = {setting.value for setting in Setting}
    kept = {name: value for name, value in environment.items() if name not in ours}
    path = environment.get("PYTHONPATH", "")
    if path.split(os.pathsep)[0] != STARTUP:
        path = STARTUP + os.pathsep + path if path else STARTUP
    return {**kept, **{setting.value: value for setting, value in settings.items() if value}, "PYTHONPATH": path}


def keep_in_children() -> None:
    """A launcher may give its child a PYTHONPATH, or a whole environment, of its own."""
    popen = sys.modules["subprocess"].Popen
    original = popen.__init__
    settings = {setting: setting.get() for setting in Setting}

    @functools.wraps(original)
    def start(self: Any, *args: Any, **kwargs: Any) -> None:
        given = os.environ if kwargs.get("env") is None else kwargs["env"]
        environment = {os.fsdecode(name): os.fsdecode(value) for name, value in given.items()}
        own = {setting: environment[setting.value] for setting in Setting if setting.value in environment}
        original(self, *args, **{**kwargs, "env": with_settings(environment, own or settings)})

    popen.__init__ = start
