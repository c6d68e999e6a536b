"""What `install` restores for all old code, whatever its model."""

from kvcompat.legacy import cache, causal_masks, config, flash, mask_builders, methods, rope


def install() -> None:
    cache.install()
    causal_masks.install_builders()
    config.install_weights_switch()
    flash.install()
    mask_builders.install_window()
    methods.install()
    rope.install_functions()
