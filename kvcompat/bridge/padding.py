"""Fit the caller's mask to what a cache really stores."""

import torch

from kvcompat.errors import CompatError


def fit(mask: torch.Tensor, stored: int, queries: int) -> torch.Tensor | None:
    """A 2-D mask for `stored` cached tokens and the new ones, or None if there is no way to line the two up."""
    if mask.shape[1] == stored + queries:
        return mask
    if mask.shape[1] >= queries and mask[:, :-queries].all():  # no padding among the old tokens, however many are left
        return torch.nn.functional.pad(mask[:, -queries:], (stored, 0), value=1)
    return None


def misfit(mask: torch.Tensor, stored: int, queries: int) -> CompatError:
    return CompatError(
        f"The attention mask covers {mask.shape[-1]} tokens, but the cache holds {stored} and {queries} are new, and "
        "there is no telling which of its columns are left. When tokens are dropped from a padded batch, drop the "
        "same columns of the mask, or run the rows one at a time."
    )
