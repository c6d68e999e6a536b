"""One call of a decoder with a bounded cache.

The decoder runs as if there were no cache, at the positions that the cache chooses, and the cache attends for it. While
a step is being compiled, nothing here reads a tensor's value.
"""

from collections.abc import Callable, Container
from typing import Any

import torch

from kvcompat.errors import CompatError
from kvcompat.eviction.architecture import Architecture
from kvcompat.eviction.attention import Scoring
from kvcompat.eviction.bounded import BoundedCache
from kvcompat.eviction.gradients import without_gradient
from kvcompat.eviction.store import Step, take_all_slots
from kvcompat.eviction.takeover import Takeover
from kvcompat.eviction.tally import Feed
from kvcompat.host.cache import without_cache
from kvcompat.host.compiler import is_tracing
from kvcompat.host.outputs import as_asked, option

#: The key of a caller's mask, in the dictionary that takes it through a model around the decoder.
PADDING = "padding"
#: Arguments that change what a token sees.
_UNWANTED = "head_mask", "encoder_hidden_states", "cross_attention_states", "cu_seq_lens_q", "block_sequence_ids"


def tokens_of(arguments: dict[str, Any]) -> torch.Tensor:
    """Anything of shape [batch, new tokens], on the input's device."""
    ids, embeddings = arguments.get("input_ids"), arguments.get("inputs_embeds")
    if embeddings is not None:
        return embeddings[..., 0]
    if ids is None:
        raise ValueError("Pass exactly one of input_ids and inputs_embeds.")
    return ids if ids.dim() == 2 else ids.reshape(-1, ids.shape[-1])


def is_traceable(cache: Any, arguments: dict[str, Any]) -> bool:
    """Whether it is a step. The model and the prompt have then been checked, outside the graph."""
    if not isinstance(cache, BoundedCache) or tokens_of(arguments).shape[1] != 1:
        return False
    if (architecture := cache.architecture) is None or not architecture.is_traceable:
        return False
    if cache.grows:
        take_all_slots(architecture)
    return cache.can_step


def _check_arguments(name: str, decoder: Any, arguments: dict[str, Any]) -> None:
    if arguments.get("use_cache") is False:
        raise CompatError(f"The model was given a {name} and use_cache=False. Leave out one of the two.")
    if option(decoder, arguments, "output_attentions", False):
        raise CompatError(f"A {name} never holds all attention weights, so it cannot give output_attentions.")
    for argument in _UNWANTED:
        if arguments.get(argument) is not None:
            raise CompatError(f"A {name} cannot be used with {argument}.")
    if arguments.get("is_causal") is False:
        raise CompatError(f"A {name} cannot be used with is_causal=False.")


def _feed(cache: BoundedCache, tokens: torch.Tensor, mask: Any) -> Feed:
    """The mask says which new tokens are padding. The cache knows about the earlier ones."""
    (batch, new), name = tokens.shape, type(cache).__name__
    if isinstance(mask, dict) and PADDING in mask:
        mask = mask[PADDING]
    if mask is None:
        return cache.feed(tokens, None, None if is_tracing() else [[]] * batch)
    is_flat = getattr(mask, "ndim", 0) == 2 and len(mask) == batch
    if is_flat and is_tracing():
        return cache.feed(tokens, mask[:, -1:].to(tokens.device) != 0, None)
    if not is_flat or not new <= mask.shape[1] <= cache.seen + new:
        raise CompatError(
            f"A {name} decides what each token sees, and takes only a mask of padding: "
            f"[{batch}, {cache.seen + new}] here, or [{batch}, {new}] for the new tokens alone."
        )
    is_real = mask.cpu() != 0
    if cache.seen and mask.shape[1] == cache.seen + new and is_real[:, :-new].sum(1).tolist() != cache.counts:
        raise CompatError(
            f"The attention mask marks other padding than this {name} was given for the same tokens. "
            "Extend the earlier mask, or call the cache's reset() for a new text."
        )
    padding = [[place for place, it in enumerate(row) if not it] for row in is_real[:, -new:].tolist()]
    return cache.feed(tokens, mask[:, -new:].to(tokens.device) != 0 if any(padding) else None, padding)


def _positions(cache: BoundedCache, feed: Feed, given: torch.Tensor | None, limit: int | None) -> torch.Tensor:
    if given is not None and cache.takes_positions:
        positions = (given[None] if given.dim() == 1 else given)[..., -feed.new :].long().clamp(min=0)
        is_beyond = limit is not None and not is_tracing() and bool(positions.max() >= limit)
    else:
        if given is not None and given.dim() > 2 and not is_tracing() and (given[-1] != given[-2]).any():
            raise CompatError(
                f"A {type(cache).__name__} cannot move an image's positions. Use H2OCache without rolling."
            )
        positions = cache.positions(feed)
        is_beyond = limit is not None and not is_tracing() and cache.last_position(feed) >= limit
    if is_beyond:
        raise CompatError(f"This model has learned {limit} positions, and no cache lets it read more tokens than that.")
    return positions


def _shared(value: Any) -> Any:
    """A copy of a private result, that the caller may change or train on."""
    return (
        tuple(map(_shared, value)) if isinstance(value, tuple) else value.clone() if torch.is_tensor(value) else value
    )


class Call(Takeover):
    def __init__(
        self, decoder: Any, cache: BoundedCache, architecture: Architecture, arguments: dict[str, Any]
    ) -> None:
        super().__init__(decoder.config)
        self.decoder, self.cache, self.architecture, self.arguments = decoder, cache, architecture, arguments
        self.tokens = tokens_of(arguments)
        _check_arguments(type(cache).__name__, decoder, arguments)
        cache.check_next(len(self.tokens), architecture)
        self.feed = _feed(cache, self.tokens, arguments.get("attention_mask"))
        self.positions = _positions(cache, self.feed, arguments.get("position_ids"), architecture.positions)
        self.done, self.depth = 0, len(architecture.layers)
        self.steps: list[Step] = []
        if self.feed.new == 1 and not is_tracing():
            self.is_private = architecture.hooks is not None and not any(architecture.hooks)
        if architecture.needs_mask:  # a real one would be as large as a score matrix
            self.mask = torch.zeros(1, 1, 1, 1, dtype=decoder.dtype, device=self.tokens.device)

    def attend(
        self,
        module: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attention_mask: Any,
        *args: Any,
        scaling: float | None = None,
        softcap: float | None = None,
        s_aux: torch.Tensor | None = None,
        **kwargs: Any,
    ) -> tuple[torch.Tensor, None]:
        index = self.done
        if index == 0:
            self.cache.begin(self.feed, self.architecture, key)
            self.steps = self.cache.steps(self.feed)
        elif index == self.depth:
            self._refuse_count("more")
        self.done = index + 1
        scoring = Scoring(self.architecture.scales[index] if scaling is None else scaling, softcap, s_aux)
        if self.steps:
            return self.steps[index].attend(query, key, value, scoring), None
        return self.cache.read(index, [query, key, value], self.feed, scoring), None

    def _refuse_count(self, count: Any) -> None:
        raise CompatError(
            f"A {type(self.cache).__name__} needs all {self.depth} layers to call the stock attention once, and it had "
            f"{count} calls. Call kvcompat.install() before anything wraps the attention's forward, and skip no layer."
        )

    def through(self, forward: Callable[..., Any], parameters: Container[str]) -> Any:
        """The outputs of the decoder's `forward`, which has these parameters."""
        arguments = without_cache(self.arguments)
        for name in ("cache_position", "position_ids"):
            arguments.pop(name, None)
        if "position_ids" in parameters:
            arguments["position_ids"] = self.positions
        if not option(self.decoder, arguments, "return_dict", True):
            arguments["return_dict"] = True
        arguments |= {"attention_mask": torch.ones_like(self.tokens, dtype=torch.long), "use_cache": False}
        outputs = self.run(forward, **arguments)
        if self.done < self.depth:
            self._refuse_count(self.done)
        self.cache.end(self.depth)
        results = {name: _shared(value) for name, value in outputs.items()} if self.is_private else {**outputs}
        first = "last_hidden_state" if "last_hidden_state" in results else "logits"
        results[first] = without_gradient(results[first], self.decoder)
        outputs = type(outputs)(**without_cache(results), **{self.architecture.cache_keyword: self.cache})
        return as_asked(self.decoder, self.arguments, outputs)
