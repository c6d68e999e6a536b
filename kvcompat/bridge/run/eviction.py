"""Run a model with a cache that keeps to a budget.

The host runs the layers as if there were no cache. Inside each attention module, under its hooks, the cache takes the
place of the stock forward: it has to see the padding, the unrotated keys and the scores.
"""

from typing import Any

import torch

from kvcompat.bridge import links, state
from kvcompat.bridge.call import DecoderCall, HostForward, as_asked
from kvcompat.bridge.detect.convention import Category
from kvcompat.bridge.detect.survey import Survey
from kvcompat.bridge.run.step import Step
from kvcompat.dating.origin import users_method
from kvcompat.errors import CompatError
from kvcompat.eviction import suitability
from kvcompat.eviction.attention import Scoring
from kvcompat.eviction.bounded import BoundedCache
from kvcompat.eviction.feed import Feed
from kvcompat.eviction.h2o import H2OCache
from kvcompat.eviction.rotation import rotary_of
from kvcompat.eviction.sink import SinkCache
from kvcompat.eviction.unpatched import without_gradient
from kvcompat.host.cache import HOST_SINK_CACHES, cache_utils, given_cache, without_cache
from kvcompat.host.outputs import rebuilt
from kvcompat.legacy.calls import takeover
from kvcompat.legacy.exports import export
from kvcompat.patching import assigned, journal


def install() -> None:
    if not HOST_SINK_CACHES:
        export("SinkCache", SinkCache)
        if cache_utils:
            journal.set(cache_utils, "SinkCache", SinkCache)


def is_for(decoder: Any, cache: Any) -> bool:
    """A subclass of the host's SinkCache that has its own `update` is left to the host, where that runs."""
    if isinstance(cache, BoundedCache):
        return True
    return (
        isinstance(cache, HOST_SINK_CACHES)
        and state.is_bridged_for_caller(decoder)
        and not users_method(cache, "update")
    )


def claim(decoder: Any, cache: Any) -> bool:
    """`is_for`, which also turns the host's own SinkCache into kvcompat's, in place."""
    if not is_for(decoder, cache):
        return False
    if isinstance(cache, H2OCache) and not state.is_bridged_for_caller(decoder):
        cache.refuse_unpatched()
    if not isinstance(cache, BoundedCache):
        if cache.get_seq_length():
            raise CompatError("This SinkCache was filled by transformers' own code, before patch. Start a new one.")
        fresh, cls = SinkCache(cache.window_length, cache.num_sink_tokens), type(cache)
        cache.__class__ = SinkCache if cls in HOST_SINK_CACHES else type(cls.__name__, (cls, SinkCache), {})
        vars(cache).update(vars(fresh))
    return True


def run(host: HostForward, decoder: Any, arguments: dict[str, Any], found: Survey) -> Any:
    cache = given_cache(arguments)
    claim(decoder, cache)
    suitability.check_family(cache, host.family.name)
    for convention in found.conventions:
        if convention.category is not Category.STOCK:
            suitability.refuse_users_code(cache, convention.source)
    if users_method(cache, "update"):  # only the model's own attention calls that
        if isinstance(cache, H2OCache):
            raise CompatError(f"{type(cache).__name__} overrides update, which an H2OCache never calls.")
        return host.function(decoder, **without_cache(arguments), **{host.cache_keyword: cache})

    call = DecoderCall(host, decoder, arguments)
    _check(call, cache, found)
    outputs = _Takeover(call, cache, found.attentions, _feed(call, cache, arguments.get("position_ids"))).through_host()
    changes = {host.cache_keyword: cache, "last_hidden_state": without_gradient(outputs["last_hidden_state"])}
    outputs = rebuilt(outputs, **changes)
    return as_asked(decoder, arguments, outputs)


def _check(call: DecoderCall, cache: BoundedCache, found: Survey) -> None:
    name = type(cache).__name__
    suitability.check_model(cache, call.family, call.decoder, found.attentions)
    cache.check_next(call.batch, len(found.attentions))
    if call.arguments.get("use_cache") is False:
        raise CompatError(f"The model was given a {name} and use_cache=False. Leave out one of the two.")
    if call.output_attentions:
        raise CompatError(f"A {name} never holds all attention weights, so it cannot give output_attentions.")
    for argument in ("head_mask", "encoder_hidden_states"):
        if call.arguments.get(argument) is not None:
            raise CompatError(f"A {name} cannot be used with {argument}.")


def _real_tokens(call: DecoderCall, cache: BoundedCache) -> torch.Tensor | None:
    """Which new tokens are not padding, or None for all. The cache knows about the earlier ones."""
    mask, new = call.mask, call.queries
    if mask is None:
        return None
    if not call.has_flat_mask or len(mask) != call.batch or not new <= mask.shape[1] <= cache.seen + new:
        raise CompatError(
            f"A {type(cache).__name__} decides what each token sees, and takes only a mask of padding: "
            f"[{call.batch}, {cache.seen + new}] here, or [{call.batch}, {new}] for the new tokens alone."
        )
    mask = mask.cpu() != 0
    if cache.seen and mask.shape[1] == cache.seen + new and mask[:, :-new].sum(1).tolist() != cache.counts:
        raise CompatError(
            f"The attention mask marks other padding than this {type(cache).__name__} was given for the same tokens. "
            "Extend the earlier mask, or call the cache's reset() for a new text."
        )
    return None if mask[:, -new:].all() else mask[:, -new:]


def _feed(call: DecoderCall, cache: BoundedCache, given_positions: torch.Tensor | None) -> Feed:
    counts, is_real = cache.counts or [0] * call.batch, _real_tokens(call, cache)
    if given_positions is not None and cache.takes_positions:
        positions = given_positions.reshape(-1, given_positions.shape[-1])[:, -call.queries :].cpu().long()
    else:
        before = torch.tensor(counts[:1] if min(counts) == max(counts) else counts)[:, None]
        positions = before + (torch.arange(call.queries) if is_real is None else is_real.cumsum(1) - 1)
    positions = positions.clamp(min=0)
    if call.family.rotary is None and positions.max() >= (limit := call.decoder.config.max_position_embeddings):
        raise CompatError(f"This model has learned {limit} positions, and no cache lets it read more tokens than that.")
    return Feed(counts, positions, is_real)


class _Takeover:
    def __init__(self, call: DecoderCall, cache: BoundedCache, attentions: list[Any], feed: Feed) -> None:
        self.call, self.cache, self.attentions, self.feed = call, cache, attentions, feed
        self.done = 0
        #: What the host gets from its mask builders. A real mask would be as large as a score matrix.
        self.mask = torch.zeros(1, 1, 1, 1, dtype=call.decoder.dtype, device=call.tokens.device)

    def through_host(self) -> Any:
        call = self.call
        for module in self.attentions:
            links.refresh(module)
        call.positions = self.feed.positions.to(call.tokens.device)
        step = Step(call.family, call.decoder, call.layout, {}, call.positions, None, False, False)
        with assigned(takeover, self), torch.no_grad():
            outputs = step.run(call.run_host, None, attention_mask=call.unpadded(), use_cache=False)
        self._check_turn(None)
        return outputs

    def _check_turn(self, module: Any) -> None:
        if module is not (self.attentions[self.done] if self.done < len(self.attentions) else None):
            raise CompatError(
                f"A {type(self.cache).__name__} needs each layer to call the stock attention once, and layer "
                f"{self.done} did not. Call kvcompat.install() before anything wraps the attention's forward."
            )

    def __call__(self, module: Any, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Stands in for one layer's attention."""
        self._check_turn(module)
        family, decoder, feed = self.call.family, self.call.decoder, self.feed
        qkv = family.heads(module, args[0] if args else kwargs["hidden_states"])
        if self.done == 0:  # by now the model has brought its frequencies up to date
            feed.rotary = rotary_of(decoder, module, int(feed.positions.max()) + 1)
            self.cache.begin(feed, len(self.attentions), qkv[1])
        config, index = decoder.config, self.done
        scoring = Scoring(
            family.scale(module, index, qkv[0].shape[3]), family.window(config, index), family.slopes(config)
        )
        output = family.project_back(module, self.cache.attend(index, qkv, feed, scoring).transpose(1, 2).flatten(2))
        self.done += 1
        return output, *family.blank_results
