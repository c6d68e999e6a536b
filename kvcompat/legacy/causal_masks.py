"""The mask builders that look at a Cache: `_update_causal_mask` and `create_causal_mask`, as old code calls them."""

import inspect
import re
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from kvcompat.dating.callers import module_caller
from kvcompat.dating.functions import named
from kvcompat.dating.origin import users_function, users_method
from kvcompat.host.attention import takeover
from kvcompat.host.cache import Cache, acts_as_cache, cache_utils, find_keyword, given_cache, has_slid_at
from kvcompat.host.compiler import is_compiling
from kvcompat.host.modules import backend_of
from kvcompat.host.structure import Structure, structure_of
from kvcompat.legacy.attributes import revive
from kvcompat.legacy.cache.lengths import limit
from kvcompat.legacy.calls import old_call
from kvcompat.ops import masks
from kvcompat.patching import journal

_METHOD = "_update_causal_mask"
_BUILDER = re.compile(r"create_\w*(causal_mask|bidirectional\w*_mask|masks_for_generate)")
_OLD_ORDER = "config", "input_embeds", "attention_mask", "cache_position", "past_key_values", "position_ids"
_RENAMED = {"input_embeds": "inputs_embeds", "past_key_values": "cache"}


def stored(cache: Any, layer_idx: int, queries: int, is_early: bool = False) -> int:
    """How many keys precede the new ones. Early on, a cache was asked how many it would still have by then."""
    if cache is None:
        return 0
    if has_slid_at(cache, layer_idx):
        return cache.layers[layer_idx].keys.shape[-2]
    layer = (layer_idx,) if layer_idx else ()  # a subclass need not take one
    return int(cache.get_usable_length(queries, *layer) if is_early else cache.get_seq_length(*layer))


def static_width(cache: Any) -> int | None:
    """How many keys a preallocated cache always returns."""
    return limit(cache) if isinstance(cache, getattr(cache_utils, "StaticCache", ())) else None


def update_causal_mask(decoder: Any, attention_mask: Any, input_tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """Takes the arguments of any release, which can be told apart by their types."""
    if not isinstance(input_tensor, torch.Tensor):
        return _first_of_opt(attention_mask, input_tensor, *args, **kwargs)
    config, (batch, queries) = decoder.config, input_tensor.shape[:2]
    backend, rest = backend_of(config), [*args, *kwargs.values()]
    if "flash" in backend:
        return attention_mask if masks.is_padded(attention_mask) else None
    if attention_mask is not None and attention_mask.dim() == 4:
        return attention_mask
    dtype, window = input_tensor.dtype, _window(decoder)
    if not rest:  # 4.38's square
        size = max(config.max_position_embeddings, queries, 0 if attention_mask is None else attention_mask.shape[1])
        return masks.by_columns(
            attention_mask, torch.arange(size, device=input_tensor.device), batch, size, dtype, None
        )
    columns = kwargs.get("cache_position", rest[0])
    cache = next((value for value in rest if acts_as_cache(value)), None)
    past, width = int(columns[0]) if cache is None else stored(cache, 0, queries), static_width(cache)
    flags = [value for value in args if isinstance(value, bool)]
    wants_weights = kwargs.get("output_attentions", flags[-1] if flags else False)
    alibi = kwargs.get("alibi", args[4] if len(args) > 4 else None)
    # 4.39 passed `cache_position` alone, and its attention never set is_causal.
    may_skip = backend == "sdpa" and len(rest) > 1 and not (wants_weights or width) and alibi is None
    if may_skip and masks.sdpa_needs_none(attention_mask, queries, past, window):
        return None
    width = width or (past + queries if attention_mask is None else attention_mask.shape[1])
    mask = masks.by_columns(attention_mask, columns, batch, width, dtype, window)
    return mask if alibi is None else masks.with_alibi(mask, alibi, config)


def _first_of_opt(
    inputs_embeds: torch.Tensor,
    input_shape: Any,
    past_key_values_length: int,
    attention_mask: Any = None,
    *rest: Any,
    **more: Any,
) -> tuple[Any, torch.Tensor]:
    """OPT's, before it took a Cache, also returned the 2-D mask from which it counts positions."""
    if attention_mask is None:
        attention_mask = inputs_embeds.new_ones(input_shape[0], past_key_values_length + input_shape[1])
    whole = masks.prepare_4d_causal_attention_mask(attention_mask, input_shape, inputs_embeds, past_key_values_length)
    return whole, attention_mask


def _window(decoder: Any) -> int | None:
    config, family = decoder.config, structure_of(decoder)
    if family and family.ever("layer>.is_sliding"):  # its layers added their own
        return None
    return getattr(config, "sliding_window", None) if getattr(config, "use_sliding_window", True) else None


def _taken_over() -> Any:
    """A cache that attends by itself needs no mask, which would be as large as a score matrix."""
    call = takeover.call
    return call if call is not None and call.skips_masks else None


def _skipped_in_takeover(original: Callable[..., Any]) -> Callable[..., Any]:
    def build(*args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs) if (run := _taken_over()) is None else run.mask

    return build


def _for_old_callers(is_in_use: bool, original: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(original)

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_in_use and (run := _taken_over()) is not None:
            return run.mask
        if not is_compiling() and module_caller():
            try:
                bound = signature.bind(self, *args, **kwargs)
            except TypeError:
                return update_causal_mask(self, *args, **kwargs)
            if old_call.get() is not None or isinstance(bound.arguments.get("past_key_values"), int):
                return update_causal_mask(self, *args, **kwargs)
        return original(self, *args, **kwargs)

    return method


class _Sized:
    """An old cache that is no `Cache`, as a hybrid's own often was, with the answers that mask builders now ask for."""

    def __init__(self, cache: Any) -> None:
        self.cache = cache

    def __getattr__(self, name: str) -> Any:
        return getattr(self.cache, name)

    def get_query_offset(self, layer_idx: int = 0) -> int:
        return self.cache.get_seq_length(layer_idx)

    def get_mask_sizes(self, queries: Any, layer_idx: int) -> tuple[int, int]:
        if not hasattr(self.cache, "get_mask_sizes"):
            return self.get_query_offset(layer_idx) + (queries if isinstance(queries, int) else len(queries)), 0
        if isinstance(queries, int) and "cache_position" in inspect.signature(self.cache.get_mask_sizes).parameters:
            queries = torch.arange(queries) + self.get_query_offset(layer_idx)
        return self.cache.get_mask_sizes(queries, layer_idx)


def _with_old_keywords(original: Callable[..., Any]) -> Callable[..., Any]:
    known = inspect.signature(original).parameters

    def create_mask(*args: Any, **kwargs: Any) -> Any:
        if run := _taken_over():
            return run.mask
        if len(args) > 3 and (isinstance(args[3], torch.Tensor) or any(acts_as_cache(value) for value in args[4:])):
            args, kwargs = (), named(_OLD_ORDER, args, kwargs)
        if "cache_position" not in known:
            kwargs.pop("cache_position", None)
        kwargs = {name if name in known else _RENAMED.get(name, name): it for name, it in kwargs.items()}
        if acts_as_cache(cache := given_cache(kwargs)) and not isinstance(cache, Cache):
            kwargs[find_keyword(kwargs) or ""] = _Sized(cache)
        return original(*args, **kwargs)

    return create_mask


def install_builders() -> None:
    home = sys.modules.get("transformers.masking_utils")
    for name in filter(_BUILDER.fullmatch, list(vars(home))) if home else ():
        if not users_method(home, name) and "input_embeds" not in inspect.signature(getattr(home, name)).parameters:
            journal.wrap(home, name, _with_old_keywords)


def install(family: Structure) -> None:
    modeling, decoder_class, in_use = family.modeling, family.decoder_class, family.mask_builders
    for name in filter(_BUILDER.fullmatch, list(vars(modeling))):
        if current := journal.successor(vars(modeling).get(name)):
            journal.set(modeling, name, current)
    if not hasattr(decoder_class, _METHOD):
        revive(decoder_class, _METHOD, update_causal_mask)
    elif not users_method(decoder_class, _METHOD):
        journal.wrap(decoder_class, _METHOD, partial(_for_old_callers, (decoder_class, _METHOD) in in_use))
    for owner, name in in_use:
        builder = getattr(owner, name)
        if users_function(builder) or journal.is_wrapper(builder):
            continue
        if isinstance(inspect.getattr_static(owner, name), staticmethod):
            journal.set(owner, name, staticmethod(_skipped_in_takeover(builder)))
        else:
            journal.wrap(owner, name, _skipped_in_takeover)
