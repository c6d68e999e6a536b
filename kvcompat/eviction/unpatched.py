"""A SinkCache in a model that runs its own attention, and so hands it nothing but keys and values.

The mask, the positions and the model's real frequencies decide whether the result is right. They are read from the
module calls that are under way.
"""

import inspect
import sys
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import nn

from kvcompat.dating.functions import named
from kvcompat.dating.origin import users_method
from kvcompat.errors import CompatError
from kvcompat.eviction import suitability
from kvcompat.eviction.bounded import BoundedCache
from kvcompat.eviction.feed import Feed
from kvcompat.eviction.rotation import Rotary, Rotation, rotary_of
from kvcompat.host.structure import structure_named, structure_of
from kvcompat.ops.masks import additive, future
from kvcompat.ops.rotary import Rope
from kvcompat.patching import process

# Up to this position, the model's float32 angles are within 0.002 of the true ones.
_ACCURATE = 2**16


def check_config(cache: BoundedCache, config: Any) -> None:
    name = getattr(config, "model_type", type(config).__name__)
    suitability.check_family(cache, name)
    suitability.check_config(cache, structure_named(name), config)


def refuse_backward(_: torch.Tensor) -> None:
    raise CompatError("SinkCache and H2OCache overwrite their tensors, and give no gradients. Train without a cache.")


def without_gradient(tensor: torch.Tensor) -> torch.Tensor:
    """A loop that forgot `no_grad` runs, but `backward` must not go on with part of the gradient."""
    if torch.is_grad_enabled():
        tensor = tensor.clone().requires_grad_()
        tensor.register_hook(torch.utils.hooks.unserializable_hook(refuse_backward))
    return tensor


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


@dataclass
class UnpatchedCall:
    feed: Feed
    depth: int
    #: By how much the model's angles exceed the cache's, [batch or 1, 1, new, rates]. None if they agree.
    offset: torch.Tensor | None = None

    @classmethod
    def find(cls, cache: Any, keys: torch.Tensor) -> "UnpatchedCall":
        """Raises unless the call that is under way will be right."""
        if cache.config is None and not process.is_installed:
            cache.needs_patch("was not given config=model.config")
        batch, new = len(keys), keys.shape[2]
        feed = Feed([cache.seen] * batch, torch.arange(cache.seen, cache.seen + new)[None])
        calls = _module_calls()
        if not calls and cache.config is not None:  # `update` was called by hand
            feed.rotary = Rotary.of_rope(Rope.from_config(cache.config))
            return cls(feed, 0)

        place = next((place for place, call in enumerate(calls) if structure_of(call["self"])), 0)
        if place < 2:
            cache.needs_patch("does not know this model")
        decoder, family = calls[place]["self"], structure_of(calls[place]["self"])
        assert family is not None
        attention, from_layer = calls[0]["self"], calls[0]["kwargs"]
        if not process.is_installed and (forward := users_method(attention, "forward")):
            cache.needs_patch(f"cannot tell what {forward.__qualname__} does to the keys")
        suitability.check_model(cache, family, decoder, [attention])
        cache.check_next(batch, depth := len(family.layers(decoder)))
        if (cache.seen and cache.counts != feed.counts) or _is_padded(calls[place]):
            cache.needs_patch("cannot leave out padding while the model runs its own attention")
        if family.host_indexes_tables and "cache_position" in family.layer_keywords:
            cache.needs_patch("would outrun this model's rotary tables, which end with the tokens that it holds")
        if "_update_causal_mask" in family.decoder_names:  # later builders ask the cache which columns it has
            _fit_mask(from_layer.get("attention_mask"), cache.get_usable_length(new), new)

        rotary = feed.rotary = rotary_of(decoder, attention, cache.window_length)
        assert rotary is not None
        positions = calls[place - 1]["kwargs"]["position_ids"].cpu()
        if cache.seen < _ACCURATE and (positions == feed.positions).all():
            return cls(feed, depth)
        return cls(feed, depth, rotary.angles(positions).float() - rotary.angles(feed.positions))

    def undo_offset(self, new_keys: torch.Tensor) -> torch.Tensor:
        return new_keys if self.offset is None else self._turn(new_keys, "undo", -self.offset)

    def add_offset(self, keys: torch.Tensor) -> torch.Tensor:
        """The query has been rotated already, so the keys have to meet it."""
        return keys if self.offset is None else self._turn(keys, "add", self.offset[:, :, -1:])

    def _turn(self, keys: torch.Tensor, name: str, angles: torch.Tensor) -> torch.Tensor:
        return self.feed.once(name, keys.device, lambda: Rotation.by(angles, keys.device))(keys).to(keys.dtype)


def _is_padded(decoder_call: dict[str, Any]) -> bool:
    names = inspect.signature(decoder_call["self"].forward).parameters if decoder_call["args"][1:] else ()
    mask = named(names, decoder_call["args"], decoder_call["kwargs"]).get("attention_mask")
    return mask is not None and not (getattr(mask, "ndim", 0) == 2 and mask.all())


def _fit_mask(mask: torch.Tensor | None, kept: int, new: int) -> None:
    """Attention will use the mask's first columns, which were made for the first tokens of the text."""
    if mask is not None and mask.dim() == 4:
        rows = mask if mask.stride(0) else mask[:1]
        rows[..., : kept + new] = additive(future(new, kept, mask.device), mask.dtype)
