"""Fit the caller's mask to what a cache really stores."""

from typing import Any

import torch

from kvcompat.caches.pairs import PairCache
from kvcompat.errors import CompatError
from kvcompat.host.cache import given_cache, only_grows
from kvcompat.ops.masks import PADDED, is_padded


def new_tokens(arguments: dict[str, Any]) -> Any:
    """A call's ids, or else its embeddings. None if it has neither."""
    return arguments.get("inputs_embeds") if arguments.get("input_ids") is None else arguments["input_ids"]


def fit(mask: torch.Tensor, stored: int, queries: int) -> torch.Tensor | None:
    """A 2-D mask for `stored` cached tokens and the new ones, or None if there is no way to line the two up."""
    if mask.shape[1] == stored + queries:
        return mask
    earlier = mask if hasattr(mask, PADDED) else mask[:, :-queries]
    if mask.shape[1] >= queries and not is_padded(earlier):  # then it does not matter which of them are left
        return torch.nn.functional.pad(mask[:, -queries:], (stored, 0), value=1)
    return None


def covering_cache(arguments: dict[str, Any]) -> torch.Tensor | None:
    """In place of a mask for the new tokens alone, with which the host would hide them from themselves. Else None."""
    mask: Any = arguments.get("attention_mask")
    cache = given_cache(arguments)
    tokens = new_tokens(arguments)
    if getattr(mask, "ndim", 0) != 2 or tokens is None or mask.shape != tokens.shape[:2]:
        return None
    is_dynamic = only_grows(cache) or (isinstance(cache, PairCache) and cache.is_hosts and not cache.is_stale)
    return fit(mask, stored, mask.shape[1]) if is_dynamic and (stored := cache.get_seq_length()) else None


def misfit(mask: torch.Tensor, stored: int, queries: int) -> CompatError:
    return CompatError(
        f"The attention mask covers {mask.shape[-1]} tokens, but the cache holds {stored} and {queries} are new, and "
        "there is no telling which of its columns are left. When tokens are dropped from a padded batch, drop the "
        "same columns of the mask, or run the rows one at a time."
    )
