"""Let transformers' own `generate` drive a bridged model. Only what each step is fed is adjusted."""

import inspect
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch

from kvcompat.bridge import state
from kvcompat.bridge.families import Family, family_of
from kvcompat.bridge.layout import check_depth
from kvcompat.bridge.links import Link
from kvcompat.bridge.ownership import Loan, is_pairs, meaning_for, slots_of
from kvcompat.bridge.survey import survey
from kvcompat.bridge.usage import names_in, parameters_of
from kvcompat.caches.pairs import Meaning, PairCache, first_keys, length_of
from kvcompat.errors import CompatError
from kvcompat.host.cache import CACHE_KEYWORDS, Cache, find_keyword, is_plain
from kvcompat.host.version import GENERATE_CACHE_KEYWORD
from kvcompat.legacy.origin import users_function
from kvcompat.process import process

_PER_TOKEN = ("input_ids", "inputs_embeds", "position_ids", "token_type_ids")


@dataclass
class _Run:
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
    steps: int = 0
    is_preparing: bool = False


_run: ContextVar[_Run | None] = ContextVar("generate", default=None)


def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
    def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        base = getattr(self, "base_model", None)
        decoder = base if family_of(base) else getattr(base, "decoder", None)
        family = family_of(decoder)
        if family is None or not process.is_installed or self.config.is_encoder_decoder:
            return original(self, *args, **kwargs)
        given = next((kwargs[name] for name in CACHE_KEYWORDS if kwargs.get(name) is not None), None)
        is_legacy = survey(family, decoder).is_legacy
        if not is_legacy and not _old_preparation(self.prepare_inputs_for_generation):
            is_hosts = isinstance(given, Cache) and not isinstance(given, PairCache) and not family.host_speaks_tuples
            is_wanted = state.is_bridged(decoder) or (is_pairs(given) and not family.host_returns_tuples)
            if is_hosts or not is_wanted or getattr(decoder.config, "add_cross_attention", False):
                return original(self, *args, **kwargs)
        kwargs = {name: value for name, value in kwargs.items() if name not in CACHE_KEYWORDS}
        return _generate(original, self, family, decoder, is_legacy, given, args, kwargs)

    return generate


def _generate(
    original: Callable[..., Any],
    model: Any,
    family: Family,
    decoder: Any,
    is_legacy: bool,
    given: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    def setting(name: str) -> Any:
        config = args[1] if len(args) > 1 else kwargs.get("generation_config")
        return kwargs.get(name, getattr(config or model.generation_config, name, None))

    prompts = (kwargs.get("inputs_embeds"), *args[:1], kwargs.get("inputs"), kwargs.get("input_ids"))
    length = next((prompt.shape[1] for prompt in prompts if prompt is not None), 1)
    mask = kwargs.get("attention_mask")
    total = length if mask is None else max(length, mask.shape[1])

    loan = Loan(given, meaning_for(family, decoder, is_legacy), family, lambda cache: 0 < total - cache.seen <= length)
    cache = loan.working
    check_depth(cache.slots, len(family.layers(decoder)))
    if cache and not 0 < total - cache.seen <= length:
        raise CompatError(
            f"The cache has seen {cache.seen} tokens, and generate was given {length} with a mask for {total}. Pass the "
            "whole history with at least one new token, or the new tokens with a mask that also covers the cached ones."
        )
    if cache and setting("use_cache") is False:
        raise CompatError("generate was given a filled cache and use_cache=False. Leave out one of the two.")
    cache.meaning = Meaning.IN_PLACE  # the caller's has been forked, and some strategies edit theirs between steps
    is_speculative = bool(setting("prompt_lookup_num_tokens")) or kwargs.get("assistant_model") is not None
    run = _Run(
        model,
        family,
        is_legacy,
        cache,
        total,
        kwargs.get("position_ids") is not None,
        is_speculative,
        bool(setting("prefill_chunk_size")),
    )
    if cache and (run.is_speculative or run.is_chunked):
        kwargs[GENERATE_CACHE_KEYWORD] = cache.exported()

    PreparationLink.attach(model)
    token, draft_token = _run.set(run), state.drafting.set(is_speculative or state.drafting.get())
    try:
        outputs = original(model, *args, **kwargs)
    finally:
        _run.reset(token)
        state.drafting.reset(draft_token)

    returned = getattr(outputs, "past_key_values", None)
    final = _adopt(run, returned) if is_pairs(returned) else run.cache
    if final:
        final.line = None
        settled = loan.settle(final)
        if returned is not None:
            outputs.past_key_values = settled
    return outputs


def _old_preparation(prepare: Any) -> bool:
    """Whether this is a `prepare_inputs_for_generation` that takes any cache to mean that the prompt has been read."""
    function = users_function(prepare.target if isinstance(prepare, PreparationLink) else prepare)
    if function is None or "past_key_values" not in parameters_of(function):
        return False
    later = {"cache_position", "next_sequence_length", "is_first_iteration", "prepare_inputs_for_generation"}
    return not any(word in name for name in (*parameters_of(function), *names_in(function)) for word in later)


def _adopt(run: _Run, offered: Any) -> PairCache:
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
        run = _run.get()
        if run is None or run.model is not self.module or run.is_preparing:
            return self.target(*args, **kwargs)
        if _old_preparation(self):
            kwargs = _for_old_code(run, args[0], kwargs)
        run.is_preparing = True
        try:
            inputs = dict(self.target(*args, **kwargs))
        finally:
            run.is_preparing = False

        keyword = find_keyword(inputs)
        offered = inputs.get(keyword or "")
        if isinstance(offered, Cache) and not isinstance(offered, PairCache) and not is_plain(offered):
            return inputs  # from cache_implementation; the model takes it or refuses it
        cache = _adopt(run, offered)
        if run.is_speculative or run.is_chunked:
            if cache and inputs.get("attention_mask") is not None:  # 4.39 and 4.40 would feed the history again
                _keep_last(inputs, inputs["attention_mask"].shape[1] - cache.seen)
        else:
            if cache and run.steps:
                _keep_last(inputs, 1)
            elif run.cache and not run.steps:  # the caller's cache, which the host has not been shown
                cache = run.cache
                _keep_last(inputs, run.mask_length - cache.seen)
                _repeat_rows(cache, len(_tokens(inputs)))
            if run.is_legacy:
                _restore_mask_and_positions(run, inputs, cache.seen)

        for name in (*CACHE_KEYWORDS, "cache_position"):
            inputs.pop(name, None)
        takes = find_keyword(inspect.signature(self.module.forward).parameters)
        inputs[takes or GENERATE_CACHE_KEYWORD] = run.cache = cache
        run.steps += 1
        return inputs


def _for_old_code(run: _Run, input_ids: torch.Tensor, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Old preparation expects None before the first step, a mask, and to work out the positions itself."""
    cache = kwargs.get(find_keyword(kwargs) or "")
    dropped = (*CACHE_KEYWORDS, *(() if run.has_own_positions else ("position_ids",)))
    kwargs = {name: value for name, value in kwargs.items() if name not in dropped}
    if kwargs.get("attention_mask") is None:
        kwargs["attention_mask"] = input_ids.new_ones(len(input_ids), run.mask_length + run.steps)
    return {**kwargs, "past_key_values": cache if slots_of(cache) else None}


def _tokens(inputs: dict[str, Any]) -> torch.Tensor:
    return inputs["inputs_embeds"] if inputs.get("input_ids") is None else inputs["input_ids"]


def _keep_last(inputs: dict[str, Any], count: int) -> None:
    for name in _PER_TOKEN:
        if inputs.get(name) is not None:
            inputs[name] = inputs[name][:, -count:]


def _repeat_rows(cache: PairCache, rows: int) -> None:
    """Beams and num_return_sequences repeat the input's rows."""
    keys = first_keys(cache[0])
    if keys is not None and rows > keys.shape[0] and rows % keys.shape[0] == 0:
        cache.batch_repeat_interleave(rows // keys.shape[0])


def _restore_mask_and_positions(run: _Run, inputs: dict[str, Any], seen: int) -> None:
    """Old `generate` always had a mask, and took positions from it."""
    tokens, mask = _tokens(inputs), inputs.get("attention_mask")
    if mask is None:
        shape = len(tokens), seen + tokens.shape[1]
        mask = inputs["attention_mask"] = torch.ones(shape, dtype=torch.long, device=tokens.device)
    is_stock = users_function(PreparationLink.attach(run.model).target) is None
    is_unset = "position_ids" in inputs and inputs["position_ids"] is None
    if not run.has_own_positions and (is_unset or (is_stock and "position_ids" in inputs)):
        positions = (mask.long().cumsum(-1) - 1).masked_fill(mask == 0, run.family.pad_position)
        inputs["position_ids"] = positions[:, -tokens.shape[1] :]
