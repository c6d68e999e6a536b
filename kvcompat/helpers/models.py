"""Decorators that let `generate`, or a stock head, call the old methods of a model."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from kvcompat import history
from kvcompat.helpers.callers import is_called_by_host, is_model, mark_migrated, owner_of, stock_class
from kvcompat.helpers.layers import Function, cache_position
from kvcompat.helpers.members import restored
from kvcompat.helpers.past import HOST_KEYWORD, cache_key, past_of, stored_tokens, to_host, to_old
from kvcompat.history import migration
from kvcompat.history.releases import Release, parse, spell
from kvcompat.host.cache import Cache, without_cache
from kvcompat.host.version import RELEASE
from kvcompat.ops.masks import positions_from

_OLD_KEYWORD = "past_key_values"
#: What transformers adds to a call of its own accord. A method that does not name one of these never needed it.
_OFFERED = {"cache_position", "logits_to_keep", "position_ids", "return_dict", "use_cache", "inputs_embeds"}


def _take_cache(model: Any, kwargs: dict[str, Any], release: Release, starts_with_none: bool = False) -> Any:
    """Puts the cache under its old keyword and in its old form, and returns it as it was given."""
    cache = kwargs.pop("cache") if "cache" in kwargs else kwargs.get(_OLD_KEYWORD)
    takes_cache = getattr(model, "_supports_cache_class", stock_class(model) is not None)
    wants_pairs = release < history.CACHE_FOR_EVERY_MODEL and (release < history.STARTS_WITH_A_CACHE or not takes_cache)
    is_empty = starts_with_none and isinstance(cache, Cache) and not cache.get_seq_length()
    if cache is not None:
        kwargs[_OLD_KEYWORD] = to_old(
            cache,
            release,
            wants_pairs or is_empty or (hasattr(cache, "cross_attention_cache") and release < migration.NO_PAIRS),
        )
    return cache


def _fitting(signature: inspect.Signature, kwargs: dict[str, Any]) -> dict[str, Any]:
    takes_any = any(it.kind is it.VAR_KEYWORD for it in signature.parameters.values())
    return {
        name: it for name, it in kwargs.items() if takes_any or name in signature.parameters or name not in _OFFERED
    }


def _naming(signature: inspect.Signature, *names: str) -> inspect.Signature:
    """`generate` checks its keywords against the signature. Trainer would take `**kwargs` for a promise."""
    added = (inspect.Parameter(it, inspect.Parameter.KEYWORD_ONLY, default=None) for it in names)
    parameters = [*signature.parameters.values(), *(it for it in added if it.name not in signature.parameters)]
    return signature.replace(parameters=sorted(parameters, key=lambda it: it.kind))


def old_forward(written_for: str, *, starts_with_none: bool = False) -> Callable[[Function], Function]:
    """For a model's forward. `starts_with_none`: it knows the first step by having no cache."""
    release = parse(written_for)

    def decorate(forward: Function) -> Function:
        mark_migrated(forward)
        signature = inspect.signature(forward)

        @functools.wraps(forward)
        def adapted(*args: Any, **kwargs: Any) -> Any:
            model, by_host = restored(owner_of(args), release), is_called_by_host(kwargs)
            cache = _take_cache(model, kwargs, release, starts_with_none and by_host)
            if by_host:
                inputs = (kwargs.get("inputs_embeds"), kwargs.get("input_ids"), *args)
                new = next(filter(torch.is_tensor, inputs), None)
                is_wanted = "cache_position" in signature.parameters and kwargs.get("cache_position") is None
                if is_wanted and new is not None and isinstance(cache, Cache):
                    stored = stored_tokens(cache)
                    has_evicted = getattr(cache, "_seen_tokens", 0) > stored
                    kwargs["cache_position"] = cache_position(stored, new, kwargs.get("position_ids"), has_evicted)
                kwargs = _fitting(signature, kwargs)
            outputs = forward(*args, **kwargs)
            if hasattr(outputs, "to_tuple") and (present := getattr(outputs, cache_key(outputs), None)) is not None:
                if isinstance(cache, Cache) or by_host:
                    # A model with a `_reorder_cache` of its own expects there what it returned.
                    present = present if hasattr(model, "_reorder_cache") else to_host(present, into=cache)
                    outputs[cache_key(outputs)] = present
                if by_host:
                    outputs[HOST_KEYWORD] = present
            return outputs

        takes_any = any(it.kind is it.VAR_KEYWORD for it in signature.parameters.values())
        always_given = ["position_ids"] * (takes_any and release < migration.GENERIC_PREPARATION)
        adapted.__signature__ = _naming(signature, HOST_KEYWORD, *always_given)  # type: ignore[attr-defined]
        return adapted

    return decorate


def _restore_mask(kwargs: dict[str, Any], like: torch.Tensor, length: int) -> None:
    """transformers drops a mask of ones, and adds positions that old methods work out for themselves."""
    positions = kwargs.get("position_ids")
    if kwargs.get("attention_mask") is None and "attention_mask" in kwargs:
        length = length if positions is None else positions.shape[-1]
        kwargs["attention_mask"] = like.new_ones((len(like), length), dtype=torch.long)
    mask: Any = kwargs.get("attention_mask")
    is_comparable = positions is not None and mask is not None and positions.shape[-1] == mask.shape[-1]
    if is_comparable and ((positions == positions_from(mask)) | (mask == 0)).all():
        del kwargs["position_ids"]


def old_inputs(written_for: str) -> Callable[[Function], Function]:
    """For `prepare_inputs_for_generation`."""
    release = parse(written_for)

    def decorate(prepare: Function) -> Function:
        signature = inspect.signature(prepare)

        @functools.wraps(prepare)
        def adapted(*args: Any, **kwargs: Any) -> Any:
            if not is_called_by_host(kwargs):
                return prepare(*args, **kwargs)
            owner, input_ids = owner_of(args), args[-1]  # it may be a method of a module around the model
            model = restored(next(filter(is_model, owner.modules())), release)
            new = kwargs.get("next_sequence_length")
            for name in {"next_sequence_length", "is_first_iteration"} - signature.parameters.keys():
                kwargs.pop(name, None)
            cache = _take_cache(model, kwargs, release)
            embeds = kwargs.get("inputs_embeds")
            length = input_ids.shape[1] + (0 if embeds is None else embeds.shape[1])
            if not model.config.is_encoder_decoder:
                _restore_mask(kwargs, input_ids, length)
            if release >= history.CACHE_POSITION and kwargs.get("cache_position") is None:
                kwargs["cache_position"] = torch.arange(length - (new or length), length, device=input_ids.device)
            inputs = dict(prepare(*args, **_fitting(signature, kwargs)))
            if _OLD_KEYWORD in inputs:
                inputs[HOST_KEYWORD] = to_host(inputs.pop(_OLD_KEYWORD), into=cache)
            return inputs

        adapted.__signature__ = _naming(signature, HOST_KEYWORD)  # type: ignore[attr-defined]
        return adapted

    return decorate


def old_update(written_for: str) -> Callable[[Function], Function]:
    """For `_update_model_kwargs_for_generation`."""
    release = parse(written_for)

    def decorate(update: Function) -> Function:
        names = inspect.signature(update).parameters

        @functools.wraps(update)
        def adapted(model: Any, outputs: Any, model_kwargs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
            if not is_called_by_host({}):
                return update(model, outputs, model_kwargs, *args, **kwargs)
            old, positions = dict(model_kwargs), model_kwargs.get("position_ids")
            _take_cache(restored(model, release), old, release)
            if not model.config.is_encoder_decoder:
                past = past_of(outputs, spell(release))
                is_known = positions is not None or old.get("attention_mask") is not None
                _restore_mask(old, outputs.logits, 0 if is_known else stored_tokens(past))
            kwargs = {name: it for name, it in kwargs.items() if name in names}
            new = update(model, outputs, old, *args, **kwargs)
            new[HOST_KEYWORD] = to_host(new.pop(_OLD_KEYWORD, None))
            if positions is not None and "position_ids" not in new:
                new["position_ids"] = positions_from(new["attention_mask"])
            return new

        return adapted

    return decorate


def stock_inputs(model: Any, release: Release, input_ids: torch.Tensor, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """What a decoder's stock `prepare_inputs_for_generation` gave."""
    kwargs |= dict(zip((_OLD_KEYWORD, "attention_mask", "inputs_embeds"), args, strict=False))
    past, mask, embeds = kwargs.get(_OLD_KEYWORD), kwargs.get("attention_mask"), kwargs.pop("inputs_embeds", None)
    stored, columns = stored_tokens(past), kwargs.get("cache_position")
    seen = getattr(past, "_seen_tokens", stored)
    if stored:
        total = input_ids.shape[1] if mask is None else max(input_ids.shape[1], mask.shape[1])
        new = 1 if release < history.FEEDS_ALL_NEW_TOKENS else max(total - seen, 1)
        input_ids = input_ids[:, -(new if columns is None else len(columns)) :]
    inputs = {"inputs_embeds": embeds} if embeds is not None and not stored else {"input_ids": input_ids}
    positions = kwargs.get("position_ids")
    if positions is None and mask is not None and "position_ids" in inspect.signature(model.forward).parameters:
        positions = positions_from(mask)
    if positions is not None:
        inputs["position_ids"] = positions[:, -next(iter(inputs.values())).shape[1] :]
    usual = {name: kwargs.get(name) for name in (_OLD_KEYWORD, "use_cache", "attention_mask")}
    others = {name: it for name, it in kwargs.items() if name != "labels"}
    picked = {name: it for name, it in others.items() if name == "cache_position"}
    return usual | (others if release >= history.PASSES_ALL_KEYWORDS else picked) | inputs


def special_inputs(prepare: Function, input_ids: torch.Tensor, **kwargs: Any) -> dict[str, Any]:
    """From the stock `prepare_inputs_for_generation` of a model that has its own, such as one that reads images."""
    past, columns = kwargs.pop(_OLD_KEYWORD, None), kwargs.get("cache_position")
    stored = stored_tokens(past)
    if RELEASE >= history.NEXT_SEQUENCE_LENGTH:
        kwargs.setdefault(
            "next_sequence_length", max(input_ids.shape[1] - stored, 1) if columns is None else len(columns)
        )
    if RELEASE >= history.VERSION_FIVE:
        kwargs.setdefault("is_first_iteration", not stored)
    return without_cache(prepare(input_ids, **{HOST_KEYWORD: to_host(past)}, **kwargs)) | {_OLD_KEYWORD: past}


def stock_update(
    release: Release, outputs: Any, model_kwargs: Any, is_encoder_decoder: bool = False, *_: Any, **kwargs: Any
) -> Any:
    """What the stock `_update_model_kwargs_for_generation` did."""
    model_kwargs[_OLD_KEYWORD] = past_of(outputs, spell(release))
    name = "decoder_attention_mask" if is_encoder_decoder else "attention_mask"
    if (mask := model_kwargs.get(name)) is not None:
        model_kwargs[name] = torch.nn.functional.pad(mask, (0, 1), value=1)
    if (kinds := model_kwargs.get("token_type_ids")) is not None:
        model_kwargs["token_type_ids"] = torch.cat([kinds, kinds[:, -1:]], dim=-1)
    if (columns := model_kwargs.get("cache_position")) is not None:
        model_kwargs["cache_position"] = columns[-1:] + kwargs.get("num_new_tokens", 1)
    return model_kwargs
