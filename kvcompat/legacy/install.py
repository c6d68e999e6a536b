"""What `install` restores for all old code, whatever its model."""

from kvcompat.legacy import aliases, announced, cache, causal_masks, config, flash, mask_builders, methods, rope


def install() -> None:
    aliases.install()
    announced.install()
    cache.install()
    causal_masks.install_builders()
    aliases.follow_builders()
    config.install_weights_switch()
    flash.install()
    mask_builders.install_home()
    methods.install()
    rope.install_functions()
