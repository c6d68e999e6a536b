"""`crop(n)` keeps the first n tokens, and none for zero."""

from collections.abc import Callable
from types import FrameType
from typing import Any

from kvcompat import history
from kvcompat.dating.callers import asking_frame
from kvcompat.host import capabilities
from kvcompat.host.cache import HAS_LAYERS, UNHELD, Cache, cache_utils, check_whole, has_slid, plain_layer
from kvcompat.host.compiler import is_compiling
from kvcompat.legacy.calls import date_asking
from kvcompat.patching import journal

_NAMES = "max_length", "maximum_length", "tokens_to_remove"


def _zero_empties(frame: FrameType, cache: Any) -> bool:
    if not capabilities.crops_relatively:
        return True
    return date_asking(frame, cache).means_old(history.RELATIVE_CROP, "whether crop(0) empties a cache")


def _argument(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    given = [*args, *(kwargs[name] for name in _NAMES if name in kwargs)]
    if len(given) != 1 or len(args) + len(kwargs) != 1:
        raise TypeError("crop() takes one argument: how many tokens to keep or, if negative, to drop.")
    return given[0]


def _keep(cache: Any, length: int) -> None:
    excess = int(Cache.get_seq_length(cache)) - length  # for recurrent layers, which count nothing
    if length and excess > 0 and not any(getattr(layer, "record_past", False) for layer in cache.layers):
        check_whole(cache)
    for index, layer in enumerate(cache.layers):
        if not length and has_slid(layer):
            cache.layers[index] = plain_layer(layer.keys[..., :0, :], layer.values[..., :0, :])
        elif (count := int(layer.get_seq_length()) - length if hasattr(layer, "get_seq_length") else excess) > 0:
            layer.crop(-count)


def _crop(original: Callable[..., None]) -> Callable[..., None]:
    def crop(self: Any, *args: Any, **kwargs: Any) -> None:
        length = _argument(args, kwargs)
        if is_compiling() or not self.layers:
            original(self, length)
            return
        frame, before = asking_frame(), self.layers[0].keys if UNHELD in vars(self) else None
        is_old = length > 0 or (length == 0 and _zero_empties(frame, self))
        if is_old and "tokens_to_remove" not in kwargs:
            _keep(self, int(length))
        else:
            original(self, length)
        if before is not None and self.layers[0].keys is not before:
            vars(self)[UNHELD] = 0

    return crop


def _any_keyword(original: Callable[..., None]) -> Callable[..., None]:
    def crop(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, _argument(args, kwargs))

    return crop


def install() -> None:
    if HAS_LAYERS:
        journal.wrap(Cache, "crop", _crop)
        journal.wrap(cache_utils.EncoderDecoderCache, "crop", _any_keyword)
