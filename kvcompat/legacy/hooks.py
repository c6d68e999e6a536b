"""What `install` restores for all old code, whatever its model."""

from kvcompat.imports import hooks as imports
from kvcompat.legacy import dtype, rope_functions
from kvcompat.models import backend, checkpoints, classes, configs, docstrings, methods, tokenizers, tying


def apply() -> None:
    for part in (dtype, rope_functions, backend, checkpoints, classes, configs, docstrings, methods, tokenizers, tying):
        part.restore()
    imports.apply()
