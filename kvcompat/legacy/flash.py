"""The helpers through which old attention called flash attention."""

import importlib
import inspect
import sys
from typing import Any

import torch

from kvcompat import history
from kvcompat.dating.callers import caller_date
from kvcompat.dating.origin import users_method
from kvcompat.host import capabilities
from kvcompat.host.compiler import is_compiling
from kvcompat.host.structure import Structure
from kvcompat.legacy.attributes import revive
from kvcompat.legacy.calls import old_call
from kvcompat.ops.unpadding import unpad_input
from kvcompat.patching import journal

FUNCTION = "_flash_attention_forward"


def _home() -> Any:
    return importlib.import_module("transformers.modeling_flash_attention_utils")


def _flash_attention_forward(
    self: Any,
    query_states: Any,
    key_states: Any,
    value_states: Any,
    attention_mask: Any,
    query_length: int,
    dropout: float = 0.0,
    softmax_scale: float | None = None,
    use_sliding_windows: bool = False,
) -> Any:
    """A method up to 4.42, and a function since."""
    states = query_states, key_states, value_states, attention_mask, query_length
    window = self.config.sliding_window if use_sliding_windows else None
    attend = _home()._flash_attention_forward
    return attend(*states, is_causal=True, dropout=dropout, softmax_scale=softmax_scale, sliding_window=window)


def _upad_input(
    self: Any,
    query_layer: torch.Tensor,
    key_layer: torch.Tensor,
    value_layer: torch.Tensor,
    attention_mask: torch.Tensor,
    query_length: int,
) -> tuple[Any, ...]:
    mask = attention_mask[:, -key_layer.shape[1] :]  # a window may have cut the keys
    keys, places, key_bounds, most_keys = unpad_input(key_layer, mask)
    asking = torch.ones_like(mask[:, -1:]) if query_length == 1 else mask[:, -query_length:]
    queries, query_places, query_bounds, most_queries = unpad_input(query_layer, asking)
    values = value_layer.flatten(0, 1)[places]
    return queries, keys, values, query_places, (query_bounds, key_bounds), (most_queries, most_keys)


def _as_before(original: Any) -> Any:
    is_told = "attn_implementation" in inspect.signature(original).parameters

    def attend(*args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return original(*args, **kwargs)
        # Later releases use the kernel that a model has loaded, and fail if none has.
        if is_told and not (kwargs.get("attn_implementation") or getattr(_home(), "_loaded_implementation", True)):
            kwargs["attn_implementation"] = "flash_attention_2"
        if isinstance(kwargs.get("sliding_window"), int) and capabilities.has_exact_flash_window:
            call = old_call.get()
            kwargs["sliding_window"] += (call.release if call else caller_date().last) < history.EXACT_FLASH_WINDOW
        return original(*args, **kwargs)

    return attend


def install() -> None:
    if not capabilities.has_flash_function or users_method(_home(), FUNCTION):
        return
    journal.wrap(_home(), FUNCTION, _as_before)
    registered = sys.modules.get("transformers.integrations.flash_attention")
    if current := journal.successor(getattr(registered, FUNCTION, None)):
        journal.set(registered, FUNCTION, current)


def install_in(family: Structure) -> None:
    revive(family.attention_class, "_upad_input", _upad_input)
    if capabilities.has_flash_function:
        revive(family.attention_class, FUNCTION, _flash_attention_forward)
