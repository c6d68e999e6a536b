"""One layer's storage, which is written in place."""

from collections.abc import Callable

import torch

from kvcompat.eviction.architecture import Placed
from kvcompat.eviction.attention import as_columns, as_rows, for_product
from kvcompat.host.compiler import is_tracing


class Storage:
    """Tensors of [batch, heads, slots, ...]. Each row fills its slots from the first, and the rest hold zeros."""

    keys: torch.Tensor
    values: torch.Tensor
    #: SinkCache: the sinks' keys at their first positions.
    sinks: torch.Tensor
    #: H2OCache: the attention that each token has had, and its place in the text (or in the cache, when rolling).
    scores: torch.Tensor
    order: torch.Tensor

    def __init__(self, **tensors: torch.Tensor) -> None:
        vars(self).update(tensors)

    def map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Storage":
        return Storage(**{name: change(tensor) for name, tensor in vars(self).items()})

    def rows(self, rows: slice) -> "Storage":
        """Views, to write through."""
        return self.map(lambda tensor: tensor[rows])

    def resized(self, slots: int) -> "Storage":
        """A copy, with room for that many."""
        made = self.map(lambda tensor: tensor)
        for name, old in vars(self).items():
            new = vars(made)[name] = _blank(old, old.shape[2] if name == "sinks" else slots)
            kept = min(old.shape[2], new.shape[2])
            new[:, :, :kept] = old[:, :, :kept]
        return made


class Group:
    """Layers that are alike, for which a step does its counting once."""

    #: H2OCache: those of all its layers, stacked. Each storage then holds a view.
    scores: torch.Tensor
    order: torch.Tensor
    #: With rolling positions: the turn for each place in the cache.
    phases: torch.Tensor

    def __init__(self, layer: Placed, storages: list[Storage]) -> None:
        self.layer, self.storages = layer, storages
        is_viewed = (
            for_product(storages[0].values[:, :, :0]).dtype is storages[0].values.dtype is storages[0].keys.dtype
        )
        self._views = [(as_columns(it.keys), as_rows(it.values)) for it in storages] if is_viewed else None

    def operands(self, index: int, width: int | None) -> tuple[torch.Tensor, torch.Tensor]:
        """A layer's keys for `score` and values for `mix`: all slots, or the first `width`."""
        if width is None and not is_tracing() and self._views is not None:  # a graph takes no views of what it writes
            return self._views[index]
        storage = self.storages[index]
        return as_columns(storage.keys[:, :, :width]), as_rows(storage.values[:, :, :width])

    def stack(self, name: str) -> None:
        stacked = vars(self)[name] = torch.stack([vars(storage)[name] for storage in self.storages])
        for index, storage in enumerate(self.storages):
            vars(storage)[name] = stacked[index]


def by_channel(like: torch.Tensor, slots: int) -> torch.Tensor:
    """Room for keys or values, with a channel's slots side by side: a CPU multiplies those a quarter faster."""
    batch, heads, _, size = like.shape
    return like.new_empty_strided((batch, heads, slots, size), (heads * size * slots, size * slots, 1, slots)).zero_()


def by_token(like: torch.Tensor, slots: int) -> torch.Tensor:
    return like.new_zeros(*like.shape[:2], slots, *like.shape[3:])


def _blank(like: torch.Tensor, slots: int) -> torch.Tensor:
    return (by_channel if _is_by_channel(like) else by_token)(like, slots)


def _is_by_channel(tensor: torch.Tensor) -> bool:
    return tensor.dim() == 4 and tensor.stride(2) == 1


def select_rows(tensor: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """`index_select`, in the same memory layout."""
    rows = rows.to(tensor.device)
    return tensor.mT.index_select(0, rows).mT if _is_by_channel(tensor) else tensor.index_select(0, rows)


def gather(tensor: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
    """`slots` is [batch, heads, count]."""
    return tensor.gather(2, slots if tensor.dim() == 3 else slots[..., None].expand(-1, -1, -1, tensor.shape[3]))


def put(tensor: torch.Tensor, slots: torch.Tensor, new: torch.Tensor, is_real: torch.Tensor | None) -> None:
    """Write keys or values into `slots`, which has their shape. A row that is not real stays as it is."""
    if is_real is not None:
        new = new.where(is_real, tensor.gather(2, slots))
    if not is_tracing():
        tensor.scatter_(2, slots, new)
        return
    # The compiler writes these in place, and would copy the whole tensor for a scatter.
    rows, heads = (torch.arange(size, device=tensor.device) for size in tensor.shape[:2])
    tensor.index_put_((rows[:, None, None], heads[:, None], slots[..., 0]), new)
