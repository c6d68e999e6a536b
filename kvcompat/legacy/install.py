"""What `install` restores for all old code, whatever its model."""

from kvcompat.legacy import cache, mask_builders, methods, rope


def apply() -> None:
    cache.restore()
    mask_builders.restore_shared()
    methods.restore()
    rope.restore_functions()
