"""What `install` restores for all old code, whatever its model."""

from kvcompat.legacy import cache, mask_builders, methods, rope


def install() -> None:
    cache.install()
    mask_builders.install_shared()
    methods.install()
    rope.install_functions()
