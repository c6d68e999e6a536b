"""What `install` restores for all old code, whatever its model."""

from kvcompat.legacy import cache, mask_builders, rope_functions


def apply() -> None:
    cache.restore()
    mask_builders.restore_shared()
    rope_functions.restore()
