"""The `Cache` classes, as code written for an earlier release knows them."""

from kvcompat.host.cache import HAS_CACHE_CLASSES
from kvcompat.legacy.cache.early import EarlyDynamicCache
from kvcompat.legacy.exports import export


def install() -> None:
    if not HAS_CACHE_CLASSES:
        export("DynamicCache", EarlyDynamicCache)
        return
    from kvcompat.legacy.cache import classes, converters, cropping, indexing, lengths, lists, subclasses

    for part in (lists, lengths, indexing, converters, cropping, classes, subclasses):
        part.install()
