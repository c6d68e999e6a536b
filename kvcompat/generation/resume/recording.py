"""Each call of a bridged model: log its tokens in the cache, or hand it to the `generate` that prepared it."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from kvcompat.bridge import context, state
from kvcompat.bridge.calls import hooks, old_meanings, positional
from kvcompat.bridge.families import decoders
from kvcompat.caches import tuples
from kvcompat.caches.forms import is_bounded, is_object, reported_length
from kvcompat.caches.pairs import WRITTEN_FOR, PairCache
from kvcompat.caches.token_log import PAD, UNKNOWN, TokenLog, encode, read_log, write_log
from kvcompat.dating.callers import module_caller
from kvcompat.generation.loop.feeder import cache_after
from kvcompat.generation.loop.run import current_run
from kvcompat.host.cache import acts_as_cache, given_cache
from kvcompat.host.compiler import is_compiling
from kvcompat.host.generation import has_no_key_value_cache
from kvcompat.patching import assigned

# A model is made of models, and the outermost one logs for the rest.
is_paused = ContextVar("is_paused", default=False)


def wrap(stock: Callable[..., Any]) -> Callable[..., Any]:
    def _call_impl(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return stock(self, *args, **kwargs)
        original = _renaming(stock) if self._forward_pre_hooks_with_kwargs or self._forward_hooks_with_kwargs else stock
        run = current_run.get()
        step = run.next_call if run is not None and run.model is self and not args else None
        if step is None and (is_paused.get() or not state.is_bridged_for_caller(self)):
            return original(self, *args, **kwargs)
        token = is_paused.set(True)  # `assigned` would show in the benchmark
        try:
            if run is None or step is None:
                return _recorded(partial(original, self), self, args, kwargs)
            run.next_call = None
            return step(partial(original, self), kwargs)
        finally:
            is_paused.reset(token)

    return _call_impl


def _renaming(original: Callable[..., Any]) -> Callable[..., Any]:
    return lambda model, *args, **kwargs: original(model, *args, **hooks.as_expected(model, kwargs))


def note_date(model: Any, cache: Any) -> None:
    """The `written_for` of `patch` holds for the model's callers, also in what they do with its caches."""
    if (release := state.written_for(model)) and acts_as_cache(cache):
        vars(cache)[WRITTEN_FOR] = release


def _recorded(call: Callable[..., Any], model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if type(kwargs.get("cache")) is tuple and module_caller():
        kwargs["cache"] = tuples.revived(kwargs["cache"])
    arguments = positional.all_named(model, args, kwargs)
    if (heads := old_meanings.head_mask_for(model, arguments)) is not None:
        call = partial(_with_head_mask, heads, call)
    ids: Any = arguments.get("input_ids")
    embeddings: Any = arguments.get("inputs_embeds")
    mask: Any = arguments.get("attention_mask")
    ids = ids if isinstance(ids, torch.Tensor) and ids.dim() == 2 and not ids.is_floating_point() else None
    if (ids is None and embeddings is None) or model.config.is_encoder_decoder or has_no_key_value_cache(model):
        return call(*args, **kwargs)

    given, inputs = given_cache(arguments), embeddings if ids is None else ids
    rows, count = inputs.shape[:2]
    log, latest = _known(given, inputs, mask), None
    if isinstance(given, PairCache) and given.line is not None and given.is_stale:
        latest = _known(given.line.latest, inputs, mask)  # only the call can tell which of the two is meant
    elif log.seen and getattr(mask, "shape", None) == (rows, count) and "attention_mask" in kwargs:
        kwargs = {
            **kwargs,
            "attention_mask": _whole_mask(mask, log, reported_length(given) if is_object(given) else None),
        }
    # The caller of a static cache may write over earlier tokens.
    columns = arguments.get("cache_position")
    is_appended = columns is None or int(columns[0]) in (log.seen, reported_length(given))

    outputs = call(*args, **kwargs)

    returned = given_cache(outputs) if isinstance(outputs, Mapping) else _cache_among(outputs)
    if latest is not None and reported_length(returned) == latest.seen + count:
        log, is_appended = latest, True
    note_date(model, returned)
    if returned is None or log.rows != rows:
        return outputs
    if has_mask := getattr(mask, "ndim", 0) == 2:
        mask = mask[:, : log.seen + count] if is_object(given) else mask  # a static cache's is as wide as itself
    log = log.extended(encode(ids, embeddings, mask))
    if has_mask and (rows > 1 or log.seen == count):
        log = replace(log, offset=_offset(model, returned, log, arguments.get("position_ids")))
    write_log(returned, log if is_appended else None)
    if returned is not given and isinstance(outputs, Mapping) and cache_after(given, outputs) is given:
        write_log(given, log if is_appended else None)
    return outputs


def _with_head_mask(heads: Any, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with assigned(context.head_mask, heads):
        return call(*args, **kwargs)


def _known(cache: Any, inputs: torch.Tensor, mask: Any) -> TokenLog:
    if log := read_log(cache):
        return log
    seen, count = reported_length(cache), inputs.shape[1]
    if not seen or getattr(mask, "ndim", 0) != 2 or mask.shape[1] <= count:
        return TokenLog.blank(len(inputs), seen, inputs.device)
    before = mask[:, :seen] if is_object(cache) else mask[:, :-count]  # tuples may have their tokens on any axis
    return TokenLog((torch.where(before == 0, PAD, UNKNOWN),), before.shape[1])


def _whole_mask(mask: torch.Tensor, log: TokenLog, stored: int | None) -> torch.Tensor:
    """From one that covers only the new tokens."""
    before = log.tokens[:, : log.seen] != PAD
    if stored is not None and stored < log.seen:
        return torch.nn.functional.pad(mask, (stored, 0), value=1) if before.all() else mask
    return torch.cat((before.to(mask), mask), dim=1)


def _cache_among(outputs: Any) -> Any:
    """With `return_dict=False`."""
    items = outputs if isinstance(outputs, tuple) else ()
    return next((item for item in items if acts_as_cache(item)), None)


def _offset(model: Any, cache: Any, log: TokenLog, positions: Any) -> torch.Tensor | None:
    if is_bounded(cache) and positions is None:  # its own positions skip padding
        return None
    padding = (log.tokens == PAD).sum(dim=1)
    if not padding.any():
        return None
    if getattr(positions, "ndim", 0) == 2:
        ahead = positions[:, -1].to(padding) + 1 - (log.seen - padding)
        return torch.minimum(ahead.clamp(min=0), padding)
    return None if any(family.positions_follow_mask for family, _ in decoders(model)) else padding
