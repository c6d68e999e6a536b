"""Leave `generate` to the host wherever it is right, so that current code gets the host's result to the bit."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch

from kvcompat import history
from kvcompat.caches.crop import cut
from kvcompat.caches.forms import is_object, reported_length
from kvcompat.caches.pairs import PairCache
from kvcompat.caches.token_log import TokenLog, write_log
from kvcompat.dating.callers import as_current
from kvcompat.errors import CompatError
from kvcompat.eviction.bounded import BoundedCache
from kvcompat.generation.conventions import Conventions
from kvcompat.generation.drafts import speculation
from kvcompat.generation.request import Request
from kvcompat.generation.resume import ending, recording
from kvcompat.generation.resume.align import Turn
from kvcompat.host import capabilities
from kvcompat.host import generation as host
from kvcompat.host import layers as host_layers
from kvcompat.host.cache import given_cache
from kvcompat.host.modules import backend_of
from kvcompat.legacy.cache import subclasses
from kvcompat.patching import assigned


def suits(request: Request, conventions: Conventions) -> bool:
    """Whether the host can run this call, as far as can be told before the input is compared with the cache."""
    caller, cache = conventions.caller, request.cache
    is_current = capabilities.generate_returns_cache and (conventions.has_hooks or not caller.is_old)
    is_drafting = speculation.wants_drafts(request)
    if conventions.is_old or not (speculation.host_drafts_rightly(request, conventions) if is_drafting else is_current):
        return False
    if not (cache is None or (cache.is_hosts if isinstance(cache, PairCache) else is_object(cache))):
        return False
    if request.setting("prefill_chunk_size") and capabilities.lacks_default_cache:
        return False
    if isinstance(cache, BoundedCache) or (cache is not None and subclasses.is_old(type(cache))):
        return False
    # Code that may be older keeps what the host has nothing for: a cache that fits the best beams, and weights.
    keeps_cache = cache is not None or request.setting("return_dict_in_generate")
    lacks_weights = request.setting("output_attentions") and backend_of(request.model.config) != "eager"
    is_lacking = (request.beams > 1 and keeps_cache) or lacks_weights
    return conventions.has_hooks or not (is_lacking and caller.may_be_before(history.NO_WEIGHTS_UNDER_SDPA))


def can_continue(request: Request, conventions: Conventions, turn: Turn) -> bool:
    """The host trusts a cache: that it holds every token before the new ones, in the rows and columns of the input."""
    seen, cache = turn.log.seen, turn.cache
    if not seen:
        return turn.is_as_given
    if request.copies > 1 or request.setting("prefill_chunk_size"):
        return False
    if turn.log.offset is not None or reported_length(cache) != seen:
        return False
    if conventions.forward or conventions.has_users_attention:  # which may take only one token at a time
        return turn.is_as_given and turn.log.tokens.shape[1] == seen + 1
    width, mask = turn.log.tokens.shape[1], request.mask
    is_under_mask = (
        capabilities.passes_next_sequence_length and turn.is_untouched and mask is not None and mask.shape[1] == width
    )
    is_clear = turn.is_as_given or (is_under_mask and width - request.tokens().shape[1] == seen)
    return is_clear and (width == seen + 1 or host_layers.takes_many(cache, width))


def run(original: Callable[..., Any], request: Request, cache: Any, turn: Turn | None) -> tuple[Any, Any]:
    """The outputs, and the cache as the call has left it."""
    start = reported_length(cache)
    try:
        with assigned(recording.is_paused, True):
            given = {} if cache is None else {host.CACHE_KEYWORD: cache}
            outputs = as_current(original, request.model, **request.arguments, **given)
    except BaseException:
        if cache is not None:
            with suppress(CompatError):
                write_log(cut(cache, start, reported_length(cache)), turn.log.cropped(start) if turn else None)
        raise
    is_mapping = isinstance(outputs, Mapping)
    final = given_cache(outputs) if is_mapping and given_cache(outputs) is not None else cache
    if final is not None:
        write_log(final, _log(request, turn, outputs["sequences"] if is_mapping else outputs, final))
    return outputs, final


def _log(request: Request, turn: Turn | None, sequences: torch.Tensor, cache: Any) -> TokenLog | None:
    """None where the cache holds something else than these tokens: other beams, a soft prompt or a healed token."""
    if request.beams > 1 or request.setting("token_healing") or (request.ids is None and request.embeddings is None):
        return None
    prompt = turn.log.tokens if turn else request.tokens()
    generated = sequences[:, 0 if request.ids is None else request.ids.shape[1] :].to(prompt.device)
    tokens = ending.joined(prompt, generated, request)
    held, seen = reported_length(cache), tokens.shape[1] - 1
    return None if held > seen else TokenLog((tokens,), seen)
