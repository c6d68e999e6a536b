"""What `install` restores for all old code, whatever its model."""

from kvcompat.imports import hooks as imports
from kvcompat.legacy import dtype, rope_functions
from kvcompat.models import checkpoints, configs, methods, tying


def apply() -> None:
    for part in (dtype, rope_functions, configs, methods, tying, checkpoints):
        part.restore()
    imports.apply()
