"""A SinkCache in a model that runs its own attention, and so hands it nothing but keys and values.

The mask, the positions and the model's real frequencies decide whether the result is right. They are read from the
module calls that are under way.
"""

import inspect
import math
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import nn

from kvcompat.dating.functions import named
from kvcompat.dating.origin import users_method
from kvcompat.eviction import suitability
from kvcompat.eviction.architecture import NOT_ROTARY, Architecture, Layer, scaling_obstacle
from kvcompat.eviction.attention import cast
from kvcompat.eviction.rotary_modules import Rotary, rotary_of
from kvcompat.eviction.rotation import Rotor, Turn, rotor
from kvcompat.host.cache import Pair
from kvcompat.host.structure import Structure, structure_named, structure_of
from kvcompat.ops.masks import additive, future
from kvcompat.ops.rotary import Rope
from kvcompat.patching import process

#: Those whose keys are known to be rotated by their rotary module and by nothing else, or to have no rotation.
_KNOWN = "llama", "mistral", "qwen2", "phi3", "gpt_neox", "opt", "gpt2", "falcon"
# Up to this position, the model's float32 angles are within 0.002 of the true ones.
_ACCURATE = 2**16


def check_config(cache: Any, config: Any) -> None:
    """As far as it tells. The model may yet be patched."""
    if (name := getattr(config, "model_type", None)) in _KNOWN:
        family, depth = structure_named(name), config.num_hidden_layers
        is_rotary = family.rotary_class is not None and not getattr(config, "alibi", False)
        obstacle = scaling_obstacle(Rope.from_config(config).kind) if is_rotary else NOT_ROTARY
        layers = tuple(Layer(family.window(config, index)) for index in range(depth))
        cache.check_model(Architecture(layers, (), obstacle=obstacle))


def _module_calls() -> list[dict[str, Any]]:
    """The `self`, `args` and `kwargs` of each module that is being called, innermost first.

    Nothing is installed here, and a cache is handed no more than keys and values, so the frames are all that it has.
    """
    calls = []
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code is nn.Module._call_impl.__code__:
            calls.append(frame.f_locals)
        frame = frame.f_back
    return calls


class UnpatchedCall:
    def __init__(self, cache: Any, keys: torch.Tensor) -> None:
        """Raises unless the call that is under way will be right."""
        if cache.config is None and not (process.is_installed or cache.seen):
            cache.needs_patch("was not given config=model.config")
        batch, _, new, size = keys.shape
        self.cache, self.count, self._turns = cache, cache.seen, dict[tuple[str, torch.device], Turn]()
        places, calls = torch.arange(cache.seen, cache.seen + new, device="cpu")[None], _module_calls()
        if calls or cache.config is None:
            config, rotary, positions = _checked(cache, calls, new)
        else:  # `update` was called by hand
            config, rotary, positions = cache.config, Rotary.of_rope(Rope.from_config(cache.config)), places

        depth, known = config.num_hidden_layers, cache.architecture
        layers = (Layer(rotation=(rotation := rotary.rotation(size))),) * depth
        is_known = known is not None and known.layers == layers
        architecture = known if is_known else Architecture(layers, (config.num_attention_heads,) * depth)
        if calls:
            cache.check_next(batch, architecture)
        cache.begin(cache.feed(keys[:, 0, :, 0], None, [[]] * batch), architecture, keys)

        self.rotation = cache.rotation_of(0)
        #: By how much the model's angles exceed the cache's, [batch or 1, 1, new, size]. None if they agree.
        self.offset: torch.Tensor | None = None
        if self.count >= _ACCURATE or (positions != places).any():
            rates = torch.tensor(rotation.rates, dtype=torch.float64, device="cpu")
            exact = rotor(self.rotation, places.device).angles(places)
            self.offset = ((positions[:, None, :, None] * rates).float().double() - exact).remainder_(math.tau).float()

    def _turned(self, keys: torch.Tensor, name: str, angles: Callable[[Rotor], torch.Tensor]) -> torch.Tensor:
        if (name, keys.device) not in self._turns:
            turning = rotor(self.rotation, keys.device)
            self._turns[name, keys.device] = turning.through(angles(turning).to(keys.device))
        return cast(self._turns[name, keys.device](keys), keys)

    def _moved_up(self, sinks: torch.Tensor, missing: int) -> torch.Tensor:
        return self._turned(sinks, "sinks", lambda it: it.angles(it.parts.new_full((1, 1), missing)))

    def update(self, index: int, new_keys: torch.Tensor, new_values: torch.Tensor) -> Pair:
        cache, count, offset, new = self.cache, self.count, self.offset, new_keys.shape[2]
        ring, storage = cache.ring, cache.storage_for(index, new_keys, new_values)
        exact = new_keys if offset is None else self._turned(new_keys, "undo", lambda _: -offset)
        if new == 1 and count >= ring.sinks:  # attention needs no order among the keys
            slot, used = ring.sinks + (count - ring.sinks) % ring.size, min(count + 1, cache.window_length)
            keys, values = storage.keys[:, :, :used], storage.values[:, :, :used]
            keys.narrow(2, slot, 1).copy_(exact)
            values.narrow(2, slot, 1).copy_(new_values)
            keys[:, :, : ring.sinks] = self._moved_up(storage.sinks, count + 1 - used)
            pair = self._for_query(keys), values
        else:
            keys, values = ring.held(storage, count, max(ring.size - new, 0))
            ring.store(storage, exact, new_values, count)
            keys[:, :, : ring.sinks] = self._moved_up(keys[:, :, : ring.sinks], count - keys.shape[2])
            pair = torch.cat((self._for_query(keys), new_keys), 2), torch.cat((values, new_values), 2)
        cache.end(1)
        return pair

    def _for_query(self, keys: torch.Tensor) -> torch.Tensor:
        """The query has been rotated already, so the keys have to meet it."""
        offset = self.offset
        return keys if offset is None else self._turned(keys, "add", lambda _: offset[:, :, -1:])


def _checked(cache: Any, calls: list[dict[str, Any]], new: int) -> tuple[Any, Rotary, torch.Tensor]:
    """The config, the rotary embedding and the positions of the decoder that is being called."""
    place = next((place for place, call in enumerate(calls) if structure_of(call["self"])), 0)
    family: Structure | None = structure_of(calls[place]["self"]) if place >= 2 else None
    if family is None or family.name not in _KNOWN:
        cache.needs_patch("cannot tell what this model's own attention does to the keys")
    assert family is not None
    decoder, attention, from_layer = calls[place]["self"], calls[0]["self"], calls[0]["kwargs"]
    if not process.is_installed and (forward := users_method(attention, "forward")):
        cache.needs_patch(f"cannot tell what {forward.__qualname__} does to the keys")
    config = decoder.config
    check_config(cache, config)
    cache.check_window(min(family.window(config, it) or cache.budget for it in range(config.num_hidden_layers)))
    suitability.check_pieces(cache, family, decoder, [attention])
    if any(count != cache.seen for count in cache.counts) or _is_padded(calls[place]):
        cache.needs_patch("cannot leave out padding while the model runs its own attention")
    if family.host_indexes_tables and "cache_position" in family.layer_keywords:
        cache.needs_patch("would outrun this model's rotary tables, which end with the tokens that it holds")
    if "_update_causal_mask" in family.decoder_names:  # later builders ask the cache which columns it has
        _fit_mask(from_layer.get("attention_mask"), cache.get_usable_length(new), new)
    rotary = rotary_of(decoder, attention, cache.window_length)
    assert rotary is not None
    return config, rotary, calls[place - 1]["kwargs"]["position_ids"].cpu()


def _is_padded(decoder_call: dict[str, Any]) -> bool:
    names = inspect.signature(decoder_call["self"].forward).parameters if decoder_call["args"][1:] else ()
    mask = named(names, decoder_call["args"], decoder_call["kwargs"]).get("attention_mask")
    return mask is not None and not (getattr(mask, "ndim", 0) == 2 and mask.all())


def _fit_mask(mask: torch.Tensor | None, kept: int, new: int) -> None:
    """Attention will use the mask's first columns, which were made for the first tokens of the text."""
    if mask is not None and mask.dim() == 4:
        rows = mask if mask.stride(0) else mask[:1]
        rows[..., : kept + new] = additive(future(new, kept, mask.device), mask.dtype)
