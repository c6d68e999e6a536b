"""What each step of `generate` is fed."""

import inspect
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch

from kvcompat.bridge.families import Family
from kvcompat.bridge.links import Link
from kvcompat.bridge.ownership import is_pairs, slots_of
from kvcompat.bridge.usage import names_in, parameters_of
from kvcompat.caches.pairs import Meaning, PairCache, first_keys, length_of
from kvcompat.host.cache import Cache, given_cache, is_plain, without_cache
from kvcompat.legacy.origin import users_function

_PER_TOKEN = ("input_ids", "inputs_embeds", "position_ids", "token_type_ids")


@dataclass
class Run:
    """One call of `generate`."""

    model: Any
    family: Family
    is_legacy: bool
    #: What the last step was given, and updated. Before the first, what the caller gave.
    cache: PairCache
    #: The length of the caller's mask, which `generate` may drop.
    mask_length: int
    has_own_positions: bool
    #: Drafting and chunked prefill choose their own tokens, and may take some back.
    is_speculative: bool
    is_chunked: bool
    #: The name under which the model's forward, which may be old, takes the cache.
    cache_keyword: str
    steps: int = 0
    is_preparing: bool = False


current_run: ContextVar[Run | None] = ContextVar("generate", default=None)


def is_old(prepare: Any) -> bool:
    """Whether this is a `prepare_inputs_for_generation` that takes any cache to mean that the prompt has been read."""
    function = users_function(prepare.target if isinstance(prepare, PreparationLink) else prepare)
    if function is None or "past_key_values" not in parameters_of(function):
        return False
    later = {"cache_position", "next_sequence_length", "is_first_iteration", "prepare_inputs_for_generation"}
    return not any(word in name for name in (*parameters_of(function), *names_in(function)) for word in later)


def adopt(run: Run, offered: Any) -> PairCache:
    """The last step's cache, in whatever form beam search, drafting or the user's own eviction has left it."""
    if isinstance(offered, PairCache):
        cache = offered
    else:
        slots = slots_of(offered)
        dropped = run.cache.seen - length_of(slots[0]) if slots and run.steps and not run.is_speculative else 0
        cache = PairCache(slots, dropped)
    cache.meaning = Meaning.IN_PLACE
    return cache


class PreparationLink(Link):
    """Hosts crop the input by what a cache stores, which goes wrong once it evicts. This crops by what it has seen."""

    attribute = "prepare_inputs_for_generation"

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.target)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        run = current_run.get()
        if run is None or run.model is not self.module or run.is_preparing:
            return self.target(*args, **kwargs)
        if is_old(self):
            kwargs = _for_old_code(run, args[0], kwargs)
        run.is_preparing = True
        try:
            inputs = dict(self.target(*args, **kwargs))
        finally:
            run.is_preparing = False

        offered = given_cache(inputs)
        if isinstance(offered, Cache) and not isinstance(offered, PairCache) and not is_plain(offered):
            return inputs  # from cache_implementation; the model takes it or refuses it
        cache = adopt(run, offered)
        if run.is_speculative:
            if cache and inputs.get("attention_mask") is not None:
                _feed_unseen(run, inputs, args[0], cache.seen)
        elif not run.is_chunked:
            if cache and run.steps:
                _keep_last(inputs, 1)
            elif run.cache and not run.steps:  # the caller's cache, which the host has not been shown
                cache = run.cache
                _keep_last(inputs, run.mask_length - cache.seen)
                _repeat_rows(cache, len(_tokens(inputs)))
            if run.is_legacy:
                _restore_mask_and_positions(run, inputs, cache.seen, users_function(self.target) is None)

        inputs = without_cache(inputs)
        inputs.pop("cache_position", None)
        inputs[run.cache_keyword] = run.cache = cache
        run.steps += 1
        return inputs


def _for_old_code(run: Run, input_ids: torch.Tensor, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Old preparation expects None before the first step, a mask, and to work out the positions itself."""
    cache, kwargs = given_cache(kwargs), without_cache(kwargs)
    if not run.has_own_positions:
        kwargs.pop("position_ids", None)
    if kwargs.get("attention_mask") is None:
        kwargs["attention_mask"] = input_ids.new_ones(len(input_ids), run.mask_length + run.steps)
    return {**kwargs, "past_key_values": cache if slots_of(cache) else None}


def _tokens(inputs: dict[str, Any]) -> torch.Tensor:
    return inputs["inputs_embeds"] if inputs.get("input_ids") is None else inputs["input_ids"]


def _keep_last(inputs: dict[str, Any], count: int) -> None:
    for name in _PER_TOKEN:
        if inputs.get(name) is not None:
            inputs[name] = inputs[name][:, -count:]


def _feed_unseen(run: Run, inputs: dict[str, Any], input_ids: torch.Tensor, seen: int) -> None:
    """4.39 and 4.40 lose count when drafted tokens are cropped off a Cache."""
    mask = inputs["attention_mask"]
    if (new := mask.shape[1] - seen) != _tokens(inputs).shape[1]:
        inputs["input_ids"] = input_ids[:, -new:]
        if "position_ids" in inputs:
            inputs["position_ids"] = _positions(run.family, mask)[:, -new:]


def _repeat_rows(cache: PairCache, rows: int) -> None:
    """Beams and num_return_sequences repeat the input's rows."""
    keys = first_keys(cache[0])
    if keys is not None and rows > keys.shape[0] and rows % keys.shape[0] == 0:
        cache.batch_repeat_interleave(rows // keys.shape[0])


def _restore_mask_and_positions(run: Run, inputs: dict[str, Any], seen: int, is_stock: bool) -> None:
    """Old `generate` always had a mask, and took positions from it."""
    tokens, mask = _tokens(inputs), inputs.get("attention_mask")
    if mask is None:
        shape = len(tokens), seen + tokens.shape[1]
        mask = inputs["attention_mask"] = torch.ones(shape, dtype=torch.long, device=tokens.device)
    is_unset = "position_ids" in inputs and inputs["position_ids"] is None
    if not run.has_own_positions and (is_unset or (is_stock and "position_ids" in inputs)):
        inputs["position_ids"] = _positions(run.family, mask)[:, -tokens.shape[1] :]


def _positions(family: Family, mask: torch.Tensor) -> torch.Tensor:
    return (mask.long().cumsum(-1) - 1).masked_fill(mask == 0, family.pad_position)


def wrap(family: Family, original: Callable[..., Any]) -> Callable[..., Any]:
    """For hand-written loops. Preparation once cropped the input by itself; now it waits to be told by how much."""

    def prepare_inputs_for_generation(self: Any, input_ids: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        cache, mask = given_cache(kwargs), kwargs.get("attention_mask")
        if is_pairs(cache) and not args and current_run.get() is None and "next_sequence_length" not in kwargs:
            new = (input_ids if mask is None else mask).shape[1] - PairCache(slots_of(cache)).seen
            kwargs["next_sequence_length"] = max(new, 1)
            if mask is not None and kwargs.get("position_ids") is None:
                kwargs["position_ids"] = _positions(family, mask)
        return original(self, input_ids, *args, **kwargs)

    return prepare_inputs_for_generation
