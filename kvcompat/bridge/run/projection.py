"""A bounded cache in stock attention that does not use the host's registry, and whose projections are known."""

from typing import Any

import torch

from kvcompat.bridge.families import Family
from kvcompat.dating.functions import named
from kvcompat.eviction.architecture import NOT_ROTARY, Architecture, Layer, scaling_obstacle
from kvcompat.eviction.attention import cast
from kvcompat.eviction.call import Call
from kvcompat.eviction.rotary_modules import rotary_of
from kvcompat.eviction.rotation import rotor
from kvcompat.ops.rotary import rotate


def describe(family: Family, decoder: Any, attentions: list[Any], cache_keyword: str) -> Architecture:
    config, depth = decoder.config, len(attentions)
    rotary, size, alibi = rotary_of(decoder, attentions[0], 0), family.head_size(config), family.alibi(decoder)
    return Architecture(
        tuple(Layer(family.window(config, index), rotary and rotary.rotation(size), alibi) for index in range(depth)),
        (config.num_attention_heads,) * depth,
        obstacle=NOT_ROTARY if rotary is None else scaling_obstacle(rotary.kind),
        positions=None if rotary or alibi else config.max_position_embeddings,
        needs_mask=True,
        cache_keyword=cache_keyword,
        is_traceable=rotary is None or "position_embeddings" in family.passed_keywords,
    )


class Projected(Call):
    """Stands in for each layer's whole attention, under its hooks."""

    def __init__(self, family: Family, *args: Any) -> None:
        super().__init__(*args)
        self.family = family
        self._turns: dict[torch.device, Any] = {}

    def forward(self, module: Any, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        family = self.family
        given = named(family.attention_parameters, args, kwargs)
        query, key, value = family.heads(module, given["hidden_states"])
        if self.architecture.layers[0].rotation is not None:
            query, key = (self._rotated(module, x, given.get("position_embeddings")) for x in (query, key))
        scale = family.scale(module, self.done, query.shape[3])
        return family.results(module, self.attend(module, query, key, value, None, scaling=scale)[0].flatten(2), given)

    def _rotated(self, module: Any, x: torch.Tensor, tables: Any) -> torch.Tensor:
        if tables is not None:
            return cast(rotate(x, *(table[:, None] for table in tables)), x)
        if x.device not in self._turns:  # by now the model has brought its frequencies up to date
            rotary = rotary_of(self.decoder, module, int(self.positions.max()) + 1)
            assert rotary is not None
            turn = rotor(rotary.rotation(x.shape[3]), x.device).by(self.positions.to(x.device))
            turned = turn.partners != torch.arange(x.shape[3], device=x.device)
            amplitude = torch.where(turned, rotary.amplitude, 1.0)
            self._turns[x.device] = turn._replace(cos=turn.cos * amplitude, sin=turn.sin * amplitude)
        return cast(self._turns[x.device](x), x)
