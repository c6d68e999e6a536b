"""The arguments of one call of a model's decoder, whichever release's names they came under."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import wraps
from typing import Any

import torch

from kvcompat.bridge.calls import padding
from kvcompat.bridge.calls.shapes import Layout
from kvcompat.bridge.context import as_host
from kvcompat.bridge.families import Family
from kvcompat.caches.pairs import PairCache, Slot, length_of
from kvcompat.dating.functions import parameter_names
from kvcompat.host.cache import cache_keyword, without_cache
from kvcompat.host.modules import twin
from kvcompat.host.outputs import option


class HostForward:
    """The host's own forward for a family's decoder."""

    def __init__(self, family: Family, function: Callable[..., Any]) -> None:
        self.family, self.function = family, function
        self.parameters = parameter_names(function)
        self.cache_keyword = cache_keyword(function)

    def under(self, settings: dict[str, Any], parts: dict[str, Any]) -> "HostForward":
        """The same, as if the decoder's config had these settings, and the decoder these modules."""

        @wraps(self.function)
        def forward(decoder: Any, /, *args: Any, **kwargs: Any) -> Any:
            stand_in = twin(decoder, config=twin(decoder.config, **settings), _modules=decoder._modules | parts)
            outputs = self.function(stand_in, *args, **kwargs)
            vars(decoder).update(vars(stand_in), config=decoder.config, _modules=decoder._modules)
            return outputs

        return twin(self, function=forward) if settings or parts else self


@dataclass
class DecoderResult:
    outputs: Any
    cache: PairCache | Any
    #: Set where the bridge, not the host, has collected them.
    attentions: tuple[Any, ...] | None = None


def fits(arguments: Mapping[str, Any], cache: PairCache) -> bool:
    """Whether the mask or the positions say that this is the cache that the caller has in mind."""
    mask: Any = arguments.get("attention_mask")
    positions = arguments.get("position_ids")
    ids, lengths = arguments.get("input_ids"), (cache.seen, cache.seen - cache.evicted)
    queries = arguments["inputs_embeds"].shape[1] if ids is None else ids.shape[-1]
    if getattr(mask, "ndim", 0) > 1 and mask.shape[-1] > queries:
        return mask.shape[-1] - queries in lengths
    return positions is not None and int(positions[..., 0].max()) in lengths


class DecoderCall:
    def __init__(self, host: HostForward, decoder: Any, arguments: dict[str, Any]) -> None:
        self.host, self.family, self.decoder, self.arguments = host, host.family, decoder, without_cache(arguments)
        ids, embeddings = arguments.get("input_ids"), arguments.get("inputs_embeds")
        if (ids is None) == (embeddings is None):
            raise ValueError("Pass exactly one of input_ids and inputs_embeds.")
        #: Anything of shape [batch, new tokens], on the input's device.
        self.tokens = arguments["inputs_embeds"][..., 0] if ids is None else ids.reshape(-1, ids.shape[-1])
        self.batch, self.queries = self.tokens.shape
        self.layout = Layout(self.family, decoder.config, self.batch)
        self.mask: Any = arguments.get("attention_mask")
        self.has_flat_mask = getattr(self.mask, "ndim", None) == 2
        self.positions: Any = arguments.get("position_ids")
        # It counts tokens seen, but the host would size masks by it. As positions it still holds.
        cache_position = self.cache_position = self.arguments.pop("cache_position", None)
        if self.positions is None and cache_position is not None and not self.family.positions_follow_mask:
            self.positions = cache_position[None]
        self.checkpoints = decoder.training and getattr(decoder, "gradient_checkpointing", False)
        self.use_cache = option(decoder, arguments, "use_cache", True) and not self.checkpoints
        self.output_attentions = option(decoder, arguments, "output_attentions", False)

    def fits(self, cache: PairCache) -> bool:
        return fits({**self.arguments, "position_ids": self.positions}, cache)

    def columns_by_mask(self) -> torch.Tensor | None:
        """Old `generate` counted `cache_position` by the tokens seen, and a bare `forward` by those stored."""
        if not self.has_flat_mask or self.positions is None or self.mask.shape[1] <= self.queries:
            return None
        return torch.arange(self.mask.shape[1] - self.queries, self.mask.shape[1], device=self.tokens.device)

    def unpadded(self, stored: int = 0) -> torch.Tensor:
        return self.tokens.new_ones(self.batch, stored + self.queries, dtype=torch.long)

    def fitted_mask(self, stored: int) -> Any:
        if not self.has_flat_mask:
            return self.mask
        fitted = padding.fit(self.mask, stored, self.queries)
        if fitted is None:
            raise padding.misfit(self.mask, stored, self.queries)
        return fitted

    def run_host(self, cache: Any, **changes: Any) -> Any:
        arguments = {**self.arguments, "position_ids": self.positions, "return_dict": True, **changes}
        if "position_ids" not in self.host.parameters:
            del arguments["position_ids"]
        return as_host(self.host.function, self.decoder, **arguments, **{self.host.cache_keyword: cache})

    def grown(self, slots: list[Slot], seen_before: int, holder: PairCache | None = None) -> PairCache:
        """The cache after this call. `holder` is one that has these slots already, and has evicted nothing."""
        # A mask that is longer than expected knows of tokens that the caller dropped.
        seen = max(seen_before + self.queries, self.mask.shape[1] if self.has_flat_mask else 0)
        evicted = seen - length_of(slots[0]) if slots else 0
        return holder if holder is not None and not evicted else PairCache(slots, evicted)
