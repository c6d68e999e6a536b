"""What `install` changes in building and loading models."""

from kvcompat.models import (
    backend,
    building,
    checkpoints,
    classes,
    configs,
    docstrings,
    dtype,
    methods,
    tokenizers,
    tying,
)


def apply() -> None:
    for part in (building, dtype, backend, checkpoints, classes, configs, docstrings, methods, tokenizers, tying):
        part.restore()
