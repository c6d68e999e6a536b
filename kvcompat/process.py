"""Whether `install` is in force."""

from dataclasses import dataclass


@dataclass
class Process:
    is_installed: bool = False
    #: Whether every model counts as patched, as under `kvcompat run`.
    patches_all: bool = False


process = Process()
