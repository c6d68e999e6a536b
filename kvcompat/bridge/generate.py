"""Let transformers' own `generate` drive a bridged model. Only what each step is fed is adjusted."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from kvcompat.bridge import state
from kvcompat.bridge.families import Family, family_of
from kvcompat.bridge.layout import check_depth
from kvcompat.bridge.ownership import Loan, calls_for_pairs, is_pairs, meaning_for
from kvcompat.bridge.preparation import PreparationLink, Run, adopt, current_run, is_old
from kvcompat.bridge.survey import survey
from kvcompat.caches.pairs import Meaning, PairCache
from kvcompat.errors import CompatError
from kvcompat.host.cache import find_keyword, given_cache, without_cache
from kvcompat.host.version import GENERATE_CACHE_KEYWORD
from kvcompat.process import process


def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
    def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        base = getattr(self, "base_model", None)
        decoder: Any = base if family_of(base) else getattr(base, "decoder", None)
        family = family_of(decoder)
        if family is None or not process.is_installed or self.config.is_encoder_decoder:
            return original(self, *args, **kwargs)
        given, is_legacy = given_cache(kwargs), survey(family, decoder).is_legacy
        if is_legacy or calls_for_pairs(family, decoder, given) or is_old(self.prepare_inputs_for_generation):
            return _generate(original, self, family, decoder, is_legacy, given, args, without_cache(kwargs))
        return original(self, *args, **kwargs)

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

    def fits(cache: PairCache) -> bool:
        return 0 < total - cache.seen <= length

    loan = Loan(given, meaning_for(family, decoder, is_legacy), family, fits)
    cache = loan.start.fork()
    check_depth(len(cache), len(family.layers(decoder)))
    if cache and not fits(cache):
        raise CompatError(
            f"The cache has seen {cache.seen} tokens, and generate was given {length} with a mask for {total}. Pass "
            "the whole history with at least one new token, or the new tokens with a mask that covers the cache too."
        )
    if cache and setting("use_cache") is False:
        raise CompatError("generate was given a filled cache and use_cache=False. Leave out one of the two.")
    cache.meaning = Meaning.IN_PLACE  # the caller's has been forked, and some strategies edit theirs between steps
    is_speculative = bool(setting("prompt_lookup_num_tokens")) or kwargs.get("assistant_model") is not None
    run = Run(
        model,
        family,
        is_legacy,
        cache,
        total,
        kwargs.get("position_ids") is not None,
        is_speculative,
        bool(setting("prefill_chunk_size")),
        find_keyword(inspect.signature(model.forward).parameters) or GENERATE_CACHE_KEYWORD,
    )
    if cache and (run.is_speculative or run.is_chunked):
        kwargs[GENERATE_CACHE_KEYWORD] = cache.exported()

    PreparationLink.attach(model)
    token, draft_token = current_run.set(run), state.drafting.set(is_speculative or state.drafting.get())
    try:
        outputs = original(model, *args, **kwargs)
    finally:
        current_run.reset(token)
        state.drafting.reset(draft_token)

    returned = given_cache(outputs) if isinstance(outputs, Mapping) else None
    final = adopt(run, returned) if is_pairs(returned) else run.cache
    if final:
        final.line = None
        settled = loan.settle(final)
        if returned is not None:
            outputs[GENERATE_CACHE_KEYWORD] = settled
    return outputs
