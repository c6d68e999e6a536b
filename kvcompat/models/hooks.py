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
    remote,
    tokenizers,
    tying,
)


def apply() -> None:
    for part in (
        building,
        dtype,
        backend,
        checkpoints,
        classes,
        configs,
        docstrings,
        methods,
        remote,
        tokenizers,
        tying,
    ):
        part.restore()
