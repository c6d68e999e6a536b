"""One layer's storage, which is written in place."""

from collections.abc import Callable

import torch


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

    def reserve(self, needed: int, limit: int) -> None:
        """Room is doubled up to the limit, so that a short text does not pay for a large budget."""
        held = self.keys.shape[2]
        if held >= min(needed, limit):
            return
        for name, old in vars(self).items():
            if name != "sinks":
                new = vars(self)[name] = _blank(old, min(max(needed, 2 * held), limit))
                new[:, :, :held] = old


def by_channel(like: torch.Tensor, storage: int = 2) -> torch.Tensor:
    """Room for keys or values, with a channel's slots side by side: a CPU multiplies those a quarter faster."""
    return like.new_zeros(*like.shape[:2], like.shape[3], storage).mT


def by_token(like: torch.Tensor, storage: int = 2) -> torch.Tensor:
    return like.new_zeros(*like.shape[:2], storage, *like.shape[3:])


def _blank(like: torch.Tensor, storage: int) -> torch.Tensor:
    return (by_token if like.is_contiguous() else by_channel)(like, storage)


def select_rows(tensor: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """`index_select`, in the same memory layout."""
    rows = rows.to(tensor.device)
    return tensor.index_select(0, rows) if tensor.is_contiguous() else tensor.mT.index_select(0, rows).mT


def gather(tensor: torch.Tensor, storage: torch.Tensor) -> torch.Tensor:
    """`storage` is [batch, heads, count]."""
    return tensor.gather(2, storage if tensor.dim() == 3 else storage[..., None].expand(-1, -1, -1, tensor.shape[3]))
