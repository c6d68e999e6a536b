"""A bounded cache's tokens under the names that other caches use. Each is a copy, made when it is asked for."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from kvcompat.errors import CompatError


def refuse_writing(*_: Any) -> NoReturn:
    raise CompatError(
        "The contents of a SinkCache or an H2OCache can be read, but not replaced: it keeps them in an order of "
        "its own. Use its crop, reset or reorder_cache, or build your own eviction on DynamicCache."
    )


class PerLayer(Sequence[torch.Tensor]):
    """`key_cache` and `value_cache`."""

    __setitem__ = __delitem__ = append = refuse_writing

    def __init__(self, read: Callable[[int], torch.Tensor], depth: int) -> None:
        self._read, self._layers = read, range(depth)

    def __len__(self) -> int:
        return len(self._layers)

    def __getitem__(self, index: Any) -> Any:
        chosen = self._layers[index]
        return list(map(self._read, chosen)) if isinstance(chosen, range) else self._read(chosen)


class LayerView:
    """An item of `layers`."""

    is_sliding = is_compileable = is_croppable = supports_early_init = False
    is_initialized = True

    keys = property(lambda self: self._cache.key_cache[self._index], refuse_writing)
    values = property(lambda self: self._cache.value_cache[self._index], refuse_writing)

    def __init__(self, cache: Any, index: int) -> None:
        self._cache, self._index = cache, index

    def get_seq_length(self) -> int:
        return self._cache.get_seq_length(self._index)
