"""What each step of `generate` is fed."""

from collections.abc import Callable
from typing import Any

import torch

from kvcompat import history
from kvcompat.bridge.calls import padding
from kvcompat.caches.forms import is_object, reported_length
from kvcompat.caches.token_log import PAD, UNKNOWN
from kvcompat.errors import CompatError
from kvcompat.eviction.bounded import BoundedCache
from kvcompat.generation.conventions import Conventions
from kvcompat.generation.loop.feeder import Inputs, tokens_of
from kvcompat.generation.loop.preparation import LOGIT_COUNTS, Preparation
from kvcompat.generation.request import Request
from kvcompat.generation.resume.conversation import Conversation, has_ended
from kvcompat.host import layers as host_layers
from kvcompat.host.cache import given_cache, without_cache
from kvcompat.host.generation import GenerateConvention
from kvcompat.legacy.cache.lengths import limit
from kvcompat.ops.masks import PADDED, is_padded, positions_from


class StepInputs:
    def __init__(
        self, request: Request, conventions: Conventions, talk: Conversation, hook: Callable[..., Any], kwargs: Inputs
    ) -> None:
        """`kwargs` are the host's for the first step."""
        self.conventions, self.talk, self.preparation = conventions, talk, Preparation(conventions, hook)
        self.model, self.has_beams, self.is_continued = request.model, request.beams > 1, request.cache is not None
        self.is_seq2seq = self.model.config.is_encoder_decoder
        self.is_padded: bool | None = None
        if not talk.is_as_given and (request.has("position_ids") or getattr(kwargs.get("position_ids"), "ndim", 0) > 2):
            raise CompatError("These position_ids are for the input alone, not the conversation. Pass the history.")

        # Later hosts make the positions, where old hooks made their own.
        is_counted = conventions.caller.is_before(history.NEXT_SEQUENCE_LENGTH) and conventions.positions_follow_mask
        ends_in_padding = is_counted and bool((talk.prompt[:, -1] == PAD).any())  # from which the host would count on
        is_redone = (conventions.is_old or ends_in_padding or not talk.is_as_given) and not request.has("position_ids")
        self.drops_positions = is_redone and "position_ids" in kwargs
        makes_none = conventions.prepare is None or conventions.prepare_convention >= GenerateConvention.NEXT_LENGTH
        needs_old_ones = is_redone and conventions.release is not None and "position_ids" in conventions.parameters
        self.sets_positions = makes_none and (self.drops_positions or needs_old_ones)
        if request.has("position_ids") or not conventions.positions_follow_mask:
            talk.offset = None

    def from_host(self, kwargs: Inputs, is_first: bool) -> Inputs:
        """The host's keywords, for the whole conversation. After the first step it carries that on by itself."""
        kwargs, talk, conventions = without_cache(kwargs), self.talk, self.conventions
        if not is_first:
            return kwargs
        takes_mask = not self.is_seq2seq and "attention_mask" in {*conventions.parameters, *kwargs}
        is_dropped = conventions.is_old and kwargs.get("attention_mask") is None  # old `generate` always had one
        if takes_mask and (is_dropped or not talk.is_as_given):
            kwargs["attention_mask"] = (talk.prompt != PAD).long()
        if not talk.is_as_given and (kinds := kwargs.get("token_type_ids")) is not None:
            before = kinds[:, :1].expand(-1, max(talk.prompt.shape[1] - kinds.shape[1], 0))
            kwargs["token_type_ids"] = torch.cat((before, kinds), dim=1)
        if conventions.forward and "num_logits_to_keep" in conventions.parameters:  # set by 4.45 to 4.48
            kwargs.setdefault("num_logits_to_keep", 1)
        if self.drops_positions:
            del kwargs["position_ids"]
        return kwargs

    def inputs(
        self, sequences: torch.Tensor, kwargs: Inputs, cache: Any, columns: range, draft: torch.Tensor
    ) -> Inputs:
        """`columns` are those of the conversation that the cache lacks. The drafted tokens follow them."""
        talk, is_first, ids = self.talk, sequences.shape[1] == self.talk.width, sequences
        is_embedded = kwargs.get("inputs_embeds") is not None and not self.is_seq2seq
        if not talk.is_as_given or (is_embedded and not is_first and columns.start):
            ids = talk.ids(sequences)
            kwargs = {name: value for name, value in kwargs.items() if name != "inputs_embeds" or is_first}
        if count := draft.shape[1]:
            ids, columns = torch.cat((ids, draft), dim=1), range(columns.start, columns.stop + count)
            kwargs = {name: self._with_drafts(name, value, count) for name, value in kwargs.items()}
        whole = kwargs.get("attention_mask")
        if not self.is_seq2seq and (mask := self._mask(sequences, kwargs, cache, columns)) is not None:
            kwargs = {**kwargs, "attention_mask": mask}

        if is_embedded and is_first and columns.start:
            kwargs = {**kwargs, "inputs_embeds": self._embedded(sequences, kwargs["inputs_embeds"])}
            inputs = self.preparation.as_if_fresh(ids, kwargs, cache, columns)
        else:
            inputs = self.preparation.inputs(ids, kwargs, cache, columns, not is_first and len(columns) == 1)
        if not self.is_seq2seq:
            self._set_positions(inputs, kwargs.get("attention_mask"))
        self._set_columns(inputs, columns)
        may_add_padding = self.conventions.update or isinstance(cache, BoundedCache)
        if not (is_first or self.is_seq2seq or may_add_padding) and inputs.get("attention_mask") is whole:
            self._note_padding(whole)
        return inputs

    def _note_padding(self, mask: Any) -> None:
        """The steps only add ones to the mask, so one look at it serves them all."""
        if getattr(mask, "ndim", 0) == 2:
            self.is_padded = is_padded(mask) if self.is_padded is None else self.is_padded
            setattr(mask, PADDED, self.is_padded)

    def _with_drafts(self, name: str, value: Any, count: int) -> Any:
        if name in LOGIT_COUNTS:
            return count + 1
        kind = name.removeprefix("decoder_") if name.startswith("decoder_") == self.is_seq2seq else None
        if value is None or kind not in ("attention_mask", "token_type_ids", "position_ids"):
            return value
        last = value[..., -1:].expand(*value.shape[:-1], count)
        if kind == "position_ids":
            last = last + torch.arange(1, count + 1, device=value.device)
        return torch.cat((value, torch.ones_like(last) if kind == "attention_mask" else last), dim=-1)

    def _mask(self, sequences: torch.Tensor, kwargs: Inputs, cache: Any, columns: range) -> torch.Tensor | None:
        mask = kwargs.get("attention_mask")
        if isinstance(cache, BoundedCache):
            if len(sequences) == 1 or self.has_beams or not self.talk.ends:
                return mask
            # The padding after a row's EOS must not push the row's own tokens out.
            is_filler = has_ended(self.talk.generated(sequences), self.talk.ends)[:, :-1]
            mask = sequences.new_ones(len(sequences), columns.stop) if mask is None else mask.clone()
            mask[:, mask.shape[1] - is_filler.shape[1] :].masked_fill_(is_filler.to(mask.device), 0)
        elif mask is not None and self.conventions.trims_mask and is_object(cache):
            most = limit(cache)
            if most is not None and reported_length(cache) + len(columns) > most:
                return mask[:, -most:]
        return mask

    def _embedded(self, sequences: torch.Tensor, given: torch.Tensor) -> torch.Tensor:
        """Embeddings for the whole conversation. Those of cached tokens are never used."""
        if self.talk.is_as_given:
            return given
        embeddings = self.model.get_input_embeddings()(self.talk.ids(sequences)).to(given)
        tail, is_given = embeddings[:, -given.shape[1] :], self.talk.prompt[:, -given.shape[1] :] == UNKNOWN
        tail[is_given] = given[:, -tail.shape[1] :][is_given]
        return embeddings

    def _set_positions(self, inputs: Inputs, mask: torch.Tensor | None) -> None:
        tokens, family = tokens_of(inputs), self.conventions.family
        if self.sets_positions and mask is not None:
            positions = positions_from(mask, family.pad_position if family else 1)
            inputs["position_ids"] = positions[:, -tokens.shape[1] :].to(tokens.device)
        if self.talk.offset is not None and inputs.get("position_ids") is not None:
            inputs["position_ids"] = inputs["position_ids"] + self.talk.offset.to(tokens.device)[:, None]

    def _set_columns(self, inputs: Inputs, columns: range) -> None:
        """`cache_position` counts the tokens seen, but masks are sized by it, so it must not outrun the cache."""
        cache, conventions = given_cache(inputs), self.conventions
        is_bridges = conventions.family is not None and (not is_object(cache) or isinstance(cache, BoundedCache))
        has_shrunk = self.is_continued and not is_bridges and not conventions.is_old and _has_shrunk(cache, columns)
        if is_bridges or has_shrunk or "cache_position" not in conventions.parameters:
            inputs.pop("cache_position", None)
        elif conventions.prepare is None and conventions.forward and inputs.get("cache_position") is None:
            inputs["cache_position"] = torch.arange(columns.start, columns.stop, device=tokens_of(inputs).device)
        mask: Any = inputs.get("attention_mask")
        if has_shrunk and getattr(mask, "ndim", 0) == 2:
            inputs["attention_mask"] = padding.fit(mask, reported_length(cache), len(columns))
            if inputs["attention_mask"] is None:
                raise padding.misfit(mask, reported_length(cache), len(columns))


def for_one_graph(inputs: Inputs) -> Inputs:
    """A bounded cache's step, with the same shapes and strides every time. A single row is never padding."""
    mask, (rows, new) = inputs.get("attention_mask"), tokens_of(inputs).shape[:2]
    if getattr(mask, "ndim", 0) == 2:
        inputs["attention_mask"] = None if rows == 1 else mask[:, -new:]  # type: ignore[index]
    return {
        name: value.clone(memory_format=torch.contiguous_format) if isinstance(value, torch.Tensor) else value
        for name, value in inputs.items()
    }


def _has_shrunk(cache: Any, columns: range) -> bool:
    """Whether the user's code has evicted tokens from a cache object."""
    if not is_object(cache) or isinstance(cache, BoundedCache) or reported_length(cache) >= columns.start:
        return False
    return not any(isinstance(layer, host_layers.StaticLayer) for layer in host_layers.layers_of(cache))
