"""What `install` restores for all old code, whatever its model."""

from kvcompat.legacy import dtype


def apply() -> None:
    dtype.restore()
