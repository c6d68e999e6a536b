"""How old attention turned queries, keys and values into its output, under each backend but the eager one."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from kvcompat import history
from kvcompat.dating.origin import users_method
from kvcompat.legacy import flash
from kvcompat.legacy.calls import old_call

#: Called as the host's attention functions are. It returns [batch, tokens, heads, size], and the weights or None.
Kernel = Callable[..., tuple[torch.Tensor, Any]]


def kernel_for(modeling: Any, module: Any, backend: str) -> Kernel | None:
    return None if backend == "eager" else partial(_sdpa if backend == "sdpa" else _flash, modeling)


def replaces_flash(modeling: Any, module: Any) -> bool:
    return bool(users_method(module, flash.FUNCTION) or users_method(modeling, flash.FUNCTION))


def _sdpa(
    modeling: Any, module: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, attention_mask: Any, **options: Any
) -> tuple[torch.Tensor, None]:
    """No mask means a causal one."""
    if hasattr(modeling, "repeat_kv"):
        k, v = (modeling.repeat_kv(x, q.shape[1] // x.shape[1]) for x in (k, v))
    is_causal = attention_mask is None and q.shape[2] > 1
    mixed = nn.functional.scaled_dot_product_attention(
        q, k, v, attention_mask, options.get("dropout", 0.0), is_causal, scale=options.get("scaling")
    )
    return mixed.transpose(1, 2), None


def _flash(
    modeling: Any, module: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, attention_mask: Any, **options: Any
) -> tuple[torch.Tensor, None]:
    """Through the helper that old code has replaced."""
    states = *(x.transpose(1, 2) for x in (q, k, v)), attention_mask, q.shape[2]
    call, window, dropout = old_call.get(), options.get("sliding_window"), options.get("dropout", 0.0)
    if call and call.release < history.FLASH_FUNCTION:
        slides = {"use_sliding_windows": True} if window and k.shape[2] > window else {}
        return module._flash_attention_forward(*states, dropout=dropout, **slides), None
    settings = {"sliding_window": window, "use_top_left_mask": False, "softmax_scale": options.get("scaling")}
    return modeling._flash_attention_forward(*states, dropout=dropout, is_causal=True, **settings), None
