"""The stock methods around a step, as hand-written loops and old overrides call them."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from transformers import GenerationMixin, PreTrainedModel

from kvcompat import history
from kvcompat.bridge import state
from kvcompat.bridge.families import families_behind, for_each_family
from kvcompat.caches.forms import slots_of
from kvcompat.caches.pairs import PairCache
from kvcompat.caches.token_log import tokens_seen
from kvcompat.dating.bytecode import takes_second_item
from kvcompat.dating.callers import users_caller
from kvcompat.dating.dates import CURRENT, Date
from kvcompat.dating.functions import Method, accepted, named, parameters_of
from kvcompat.dating.origin import users_method
from kvcompat.dating.register import date_of_frame
from kvcompat.generation.conventions import users_hook
from kvcompat.generation.loop.feeder import keep_last
from kvcompat.generation.loop.preparation import LOGIT_COUNTS, wanted_columns
from kvcompat.host import capabilities
from kvcompat.host import generation as host
from kvcompat.host.cache import given_cache, without_cache
from kvcompat.host.generation import PREPARE, UPDATE, GenerateConvention
from kvcompat.legacy.attributes import ForUsers, revive
from kvcompat.ops.masks import positions_from
from kvcompat.patching import journal

#: What recurrent models once called their cache. Only one name is carried from step to step now.
_STATES = frozenset({"state", "mems", "past_buckets_states", "cache_params"})


def install() -> None:
    _wrap_preparation(GenerationMixin)
    for_each_family(lambda family: _wrap_preparation(family.head_class or object))
    if not users_method(GenerationMixin, UPDATE):
        journal.wrap(GenerationMixin, UPDATE, _updating)
    revive(GenerationMixin, "_extract_past_from_model_output", _extracting(GenerationMixin), replaces=True)
    journal.add(PreTrainedModel, "_supports_cache_class", ForUsers(_takes_cache_objects))
    if not users_method(GenerationMixin, host.REORDER):  # the host's own only raises
        journal.set(GenerationMixin, host.REORDER, ForUsers(lambda cls, date: _reorder_cache))
    revive(GenerationMixin, "_extend_attention_mask", _extend_attention_mask)
    revive(GenerationMixin, "_extend_token_type_ids", _extend_token_type_ids)
    if hasattr(GenerationMixin, "_get_initial_cache_position"):
        journal.wrap(GenerationMixin, "_get_initial_cache_position", _positioning)
    else:
        revive(GenerationMixin, "_get_initial_cache_position", _positioning(None))


def _takes_cache_objects(cls: type, date: Date) -> bool:
    return any(not date.is_before(family.milestones.takes_cache) for family in families_behind(cls))


def _reorder_cache(past_key_values: Any, beam_idx: torch.Tensor) -> Any:
    pairs = PairCache(slots_of(past_key_values))
    pairs.reorder_cache(beam_idx)
    return tuple(pairs)


def _wrap_preparation(owner: type) -> None:
    if PREPARE in vars(owner) and not users_method(owner, PREPARE):
        journal.wrap(owner, PREPARE, _preparing)


def _caller(model: Any) -> Date:
    frame = users_caller()
    return CURRENT if frame is None else date_of_frame(frame, state.written_for(model))


def _is_old_call(model: Any, input_ids: torch.Tensor, kwargs: dict[str, Any]) -> bool:
    """With the host's keyword, it is old only if it repeats the cached tokens, which the host would feed again."""
    if not _caller(model).may_be_before(history.NEXT_SEQUENCE_LENGTH):
        return False
    mask = kwargs.get("attention_mask")
    return "cache" not in kwargs or (
        getattr(mask, "shape", None) == input_ids.shape and tokens_seen(kwargs["cache"]) > 0
    )


def _preparing(original: Method) -> Method:
    """Preparation once worked out by itself which tokens are new, and their positions. Now it waits to be told."""

    def prepare_inputs_for_generation(self: Any, input_ids: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if capabilities.preparation_needs_mask and kwargs.get("attention_mask") is None and len(args) < 2:
            kwargs["attention_mask"] = torch.ones_like(input_ids)
        columns = wanted_columns.get()
        is_told = "next_sequence_length" in kwargs or (
            host.CONVENTION < GenerateConvention.NEXT_LENGTH and "cache_position" in kwargs
        )
        if columns is None and (
            is_told or any(type(it) is int for it in args) or not _is_old_call(self, input_ids, kwargs)
        ):
            return original(self, input_ids, *args, **kwargs)
        kwargs = named(("past_key_values", "attention_mask", "inputs_embeds"), args, kwargs)
        keyword = "cache" if "cache" in kwargs else "past_key_values"
        cache, is_seq2seq = given_cache(kwargs), self.config.is_encoder_decoder
        mask = None if is_seq2seq else kwargs.get("attention_mask")
        if columns is None:
            columns = _new_columns(self, input_ids, cache, mask, kwargs)
        if columns is None:
            return original(self, input_ids, **kwargs)

        kwargs = {**without_cache(kwargs), host.CACHE_KEYWORD: cache}
        if capabilities.passes_cache_position:
            kwargs["cache_position"] = torch.arange(columns.start, columns.stop, device=input_ids.device)
        if host.CONVENTION >= GenerateConvention.NEXT_LENGTH:
            kwargs["next_sequence_length"] = len(columns) if columns.start else None
            kwargs["is_first_iteration"] = not columns.start
        makes_positions = kwargs.get("position_ids") is None
        inputs = {
            name: it
            for name, it in original(self, input_ids, **kwargs).items()
            if it is not None or name not in LOGIT_COUNTS
        }
        if (
            mask is not None
            and makes_positions
            and "position_ids" not in inputs
            and "position_ids" in inspect.signature(self.forward).parameters
        ):
            inputs["position_ids"] = positions_from(mask)
        if columns.start:
            keep_last(inputs, len(columns))
        if not capabilities.passes_cache_position or wanted_columns.get() is None:
            inputs.pop("cache_position", None)
        return {"attention_mask": mask, **without_cache(inputs), keyword: given_cache(inputs)}

    return prepare_inputs_for_generation


def _new_columns(model: Any, input_ids: torch.Tensor, cache: Any, mask: Any, kwargs: dict[str, Any]) -> range | None:
    """None where the host's own reading stands."""
    if host.CONVENTION is GenerateConvention.PAST_LENGTH and not state.is_bridged(model, _caller(model)):
        return None
    seen, embeddings = tokens_seen(cache), kwargs.get("inputs_embeds")
    width = input_ids.shape[1] if embeddings is None or seen else embeddings.shape[1]
    if seen and (slots := kwargs.get("cache_position")) is not None:
        return range(int(slots[0]), int(slots[-1]) + 1)
    if (
        seen
        and mask is None
        and host.CONVENTION >= GenerateConvention.NEXT_LENGTH
        and not state.is_bridged(model, _caller(model))
    ):
        return None
    total = width if mask is None else max(width, mask.shape[1])
    return range(seen, max(total, seen + 1))


def _updating(original: Method) -> Method:
    def _update_model_kwargs_for_generation(
        self: Any, outputs: Any, model_kwargs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        caller = _caller(self)
        for name in _STATES.intersection(outputs if isinstance(outputs, Mapping) else ()):
            if (prepare := users_hook(self, PREPARE)) and name in parameters_of(prepare):
                model_kwargs[name] = outputs[name]
        has_old_key = "past_key_values" in model_kwargs or not capabilities.names_it_cache
        if not (caller.is_old or (has_old_key and caller.may_be_before(history.PLAIN_KEYWORD))):
            return original(self, outputs, model_kwargs, *args, **kwargs)
        options = accepted(original, named(("is_encoder_decoder",), args, kwargs))
        if "model_inputs" in accepted(original, {"model_inputs": None}):  # 4.38 and 4.39
            options.setdefault("model_inputs", {})
        slots = model_kwargs.get("cache_position")
        # Some releases insist on cache positions, and others on a mask if they find its key.
        given = {name: value for name, value in model_kwargs.items() if value is not None}
        given["cache_position"] = torch.zeros(1, dtype=torch.long) if slots is None else slots
        updated = without_cache(original(self, outputs, given, **options))
        del updated["cache_position"]
        if slots is not None:
            count = options.get("num_new_tokens", 1)
            later = slots[-1:] + torch.arange(1, count + 1, device=slots.device)
            updated["cache_position"] = later[-1:] if model_kwargs.get("use_cache", True) else torch.cat((slots, later))
        model_kwargs.update(updated | {"cache" if "cache" in model_kwargs else "past_key_values": given_cache(outputs)})
        return model_kwargs

    return _update_model_kwargs_for_generation


def _extracting(mixin: type) -> Method:
    """It gave the cache, and from 4.42 its name and the cache."""
    original = getattr(mixin, "_extract_past_from_model_output", None)

    def _extract_past_from_model_output(self: Any, outputs: Any, *args: Any, **kwargs: Any) -> Any:
        frame = users_caller()
        if frame is None and original is not None:
            return original(self, outputs, *args, **kwargs)
        cache = next(
            (outputs[name] for name in ("mems", "past_buckets_states") if name in outputs), given_cache(outputs)
        )
        return ("past_key_values", cache) if frame is not None and takes_second_item(frame) else cache

    return _extract_past_from_model_output


def _positioning(original: Method | None) -> Method:
    """It took the input, and from 4.52 the input's length and device."""

    def _get_initial_cache_position(self: Any, *args: Any, **kwargs: Any) -> Any:
        if original is not None and users_caller() is None:
            return original(self, *args, **kwargs)
        first, *others, model_kwargs = *args, *kwargs.values()
        length, device = (first, *others) if others else (first.shape[1], first.device)
        if model_kwargs.get("inputs_embeds") is not None and not self.config.is_encoder_decoder:
            length = model_kwargs["inputs_embeds"].shape[1]
        if model_kwargs.get("cache_position") is None:
            model_kwargs["cache_position"] = torch.arange(length, device=device)[
                tokens_seen(given_cache(model_kwargs)) :
            ]
        return model_kwargs

    return _get_initial_cache_position


def _lengthened(name: str, repeats_last: bool, model: Any, model_kwargs: dict[str, Any], length: int) -> dict[str, Any]:
    if not repeats_last and model.config.is_encoder_decoder:
        name = f"decoder_{name}"
    if (value := model_kwargs.get(name)) is not None and value.shape[1] < length:
        last = value[:, -1:] if repeats_last else torch.ones_like(value[:, -1:])
        model_kwargs[name] = torch.cat((value, last.expand(-1, length - value.shape[1])), dim=1)
    return model_kwargs


def _extend_attention_mask(self: Any, model_kwargs: dict[str, Any], new_mask_length: int) -> dict[str, Any]:
    return _lengthened("attention_mask", False, self, model_kwargs, new_mask_length)


def _extend_token_type_ids(self: Any, model_kwargs: dict[str, Any], new_length: int) -> dict[str, Any]:
    return _lengthened("token_type_ids", True, self, model_kwargs, new_length)
