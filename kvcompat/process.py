"""What `install` was told."""

from dataclasses import dataclass

from kvcompat.release import Release


@dataclass
class Process:
    is_installed: bool = False
    #: Whether every model is bridged, even with no `written_for`.
    bridges_all: bool = False
    written_for: Release | None = None


process = Process()
