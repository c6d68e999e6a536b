"""Calls from old code into transformers."""

import contextlib
import functools
import inspect
from typing import Any

import torch
from torch import nn

from kvcompat import history
from kvcompat.errors import CompatError
from kvcompat.helpers.callers import attention_in, config_of, is_attention, is_model, is_stock, stock_class
from kvcompat.helpers.layers import Function, Slot
from kvcompat.helpers.list_cache import ListCache, only_grows
from kvcompat.helpers.members import restored, stock_angles
from kvcompat.helpers.models import special_inputs, stock_inputs, stock_update
from kvcompat.helpers.past import HOST_KEYWORD, cache_key, returns_pairs, stored_tokens, to_host, to_old, upgraded
from kvcompat.history import CACHE_KEYWORDS, migration
from kvcompat.history.releases import Release, parse
from kvcompat.host.cache import Cache, DynamicCache, find_keyword, given_cache, without_cache
from kvcompat.ops.masks import additive, columns_after

_LAYER_ORDER = (
    "hidden_states attention_mask position_ids past_key_value output_attentions use_cache cache_position "
    "position_embeddings"
)
_INTERFACE_ORDER = "hidden_states position_embeddings attention_mask past_key_value cache_position"
_RENAMED = {"input_embeds": "inputs_embeds", "num_logits_to_keep": "logits_to_keep"}


def old_call(callee: Any, written_for: str) -> Function:
    """`callee`, taking the arguments and giving the results of that release. Old code is called as it is."""
    return functools.partial(_call, callee, parse(written_for))


@functools.lru_cache(maxsize=256)
def _names_of(function: Any) -> tuple[str, ...]:
    """Its parameters, with `**` for any keyword."""
    parameters = inspect.signature(function).parameters.values()
    return tuple("**" if it.kind is it.VAR_KEYWORD else it.name for it in parameters if it.name != "self")


def _call(callee: Any, release: Release, /, *args: Any, **kwargs: Any) -> Any:
    if (
        inspect.isfunction(callee)
        and is_stock(_written_constructor(callee))
        and args
        and isinstance(args[0], nn.Module)
    ):
        callee, args = callee.__get__(args[0]), args[1:]
    owner: Any = callee if isinstance(callee, nn.Module) else getattr(callee, "__self__", None)
    function = callee.forward if callee is owner else callee
    function = getattr(function, "__func__", function)
    is_class = isinstance(callee, type) and issubclass(callee, nn.Module)
    if is_class or (isinstance(owner, nn.Module) and "_modules" not in vars(owner)):
        constructor = _written_constructor(callee.__init__ if is_class else function)
        return (
            _build(callee, constructor, owner, release, args, kwargs)
            if is_stock(constructor)
            else callee(*args, **kwargs)
        )
    name = getattr(function, "__name__", "")
    if isinstance(owner, nn.Module):
        owner = owner if is_stock(function) else _wrapped_model(owner, function)
    elif is_stock(function) or hasattr(function, "to_tuple"):
        return _call_function(callee, args, kwargs)
    else:
        owner = None
    if owner is None:
        for value in (*args, given_cache(kwargs)):
            upgraded(value, release)
        return callee(*args, **kwargs)
    if name == "prepare_inputs_for_generation":
        is_usual = function.__qualname__.startswith("GenerationMixin.") and not config_of(owner).is_encoder_decoder
        return stock_inputs(owner, release, *args, **kwargs) if is_usual else special_inputs(callee, *args, **kwargs)
    if name == "_update_model_kwargs_for_generation":
        return stock_update(release, *args, **kwargs)
    if attention_in(owner) is not None or is_attention(owner):
        return _call_layer(callee, owner, _names_of(function), release, args, kwargs)
    return _call_model(callee, owner, _names_of(function), release, args, kwargs)


def _wrapped_model(wrapper: nn.Module, function: Any) -> Any:
    """The model to which a wrapper, such as peft's, hands on any keyword. None for old code."""
    names = _names_of(function) if inspect.isfunction(function) else ("**",)
    if any(keyword in names for keyword in CACHE_KEYWORDS[1:]) or not {"**", "cache"}.intersection(names):
        return None
    return next(filter(is_model, wrapper.modules()), None)


def _call_function(callee: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A mask builder, or the class of a model's output."""
    names = _names_of(callee)
    renamed = {**_RENAMED, "past_key_values": "cache"}
    kwargs = {(new if (new := renamed.get(name)) in names else name): it for name, it in kwargs.items()}
    if "cache_position" not in names:
        kwargs.pop("cache_position", None)
        if len(args) > 3 and "inputs_embeds" in names:
            args = (*args[:3], *args[4:])
    return callee(*args, **kwargs)


def _written_constructor(function: Any) -> Any:
    """Past the wrapper that hub kernels put around it, which keeps neither its name nor its signature."""
    if getattr(function, "__name__", None) != "new_init":
        return function
    inner = (cell.cell_contents for cell in function.__closure__ if inspect.isfunction(cell.cell_contents))
    return _written_constructor(next(inner))


def _build(callee: Any, constructor: Any, owner: Any, release: Release, args: Any, kwargs: dict[str, Any]) -> Any:
    names = _names_of(constructor)
    if "layer_idx" in names[len(args) :]:
        kwargs.setdefault("layer_idx", None)
    if "device" not in names and "Rotary" in getattr(callee, "__name__", ""):
        device = kwargs.pop("device", args[1] if len(args) > 1 else None)
        return callee(*args[:1], **kwargs).to(device)
    built = callee(*args, **kwargs)
    restored(built if owner is None else owner, release)
    return built


def _call_model(callee: Any, model: Any, names: tuple[str, ...], release: Release, args: Any, kwargs: Any) -> Any:
    keyword, is_generate = find_keyword(names), "generation_config" in names
    if keyword and len(args) > names.index(keyword) + 2:
        raise CompatError(f"The parameters of {type(model).__name__} have moved. Pass these arguments by keyword.")
    if keyword and len(args) > names.index(keyword):
        args, kwargs = (), dict(zip(names, args, strict=False)) | kwargs
    given, config = given_cache(kwargs), getattr(model, "config", None)
    kwargs = {_RENAMED.get(name, name): it for name, it in without_cache(kwargs).items()}
    cache = (
        upgraded(given, release)
        if isinstance(given, Cache)
        else to_host(given or None if isinstance(given, tuple | list) else given)
    )
    uses_cache = getattr(config, "use_cache", False) if kwargs.get("use_cache") is None else kwargs["use_cache"]
    slides = getattr(config, "sliding_window", None) and release < history.PREFILLED_LAYERS
    if cache is None and keyword and uses_cache and slides and only_grows(DynamicCache(config=config)):
        cache = ListCache()  # the model's own would drop what leaves the window
        cache.stands_for_pairs = True
    if cache is not None:
        kwargs[keyword or HOST_KEYWORD] = cache
    columns = None if "cache_position" in names else kwargs.pop("cache_position", None)
    if columns is not None and kwargs.get("position_ids") is None and "position_ids" in names:
        kwargs["position_ids"] = columns[None]
    mask = kwargs.get("attention_mask")
    if release < migration.NO_PAIRS and getattr(mask, "ndim", 0) == 4 and mask.min() >= 0 and mask.max() == 1:
        kwargs["attention_mask"] = additive(mask == 0, model.dtype)  # it held 1 for a key that is seen

    new = next(filter(torch.is_tensor, (kwargs.get("inputs_embeds"), kwargs.get("input_ids"), *args)), None)
    if getattr(mask, "ndim", 0) == 2 and isinstance(cache, Cache) and new is not None and not is_generate:
        missing = cache.get_seq_length() + new.shape[1] - mask.shape[1]
        if missing > 0 and release < migration.MASK_FUNCTIONS and not hasattr(cache, "cross_attention_cache"):
            kwargs["attention_mask"] = torch.nn.functional.pad(mask, (0, missing), value=1)  # the rest was visible

    with contextlib.ExitStack() as undo:
        for holder, name, value in _old_settings(model, config, release, kwargs):
            undo.callback(setattr, holder, name, getattr(holder, name))
            setattr(holder, name, value)
        outputs = callee(*args, **kwargs)
    has_ids = args or kwargs.get("input_ids") is not None or kwargs.get("inputs") is not None
    if is_generate and release < history.NO_LEADING_BOS and kwargs.get("inputs_embeds") is not None and not has_ids:
        outputs = _after_bos(model, outputs, kwargs)
    wants_pairs = not isinstance(given, Cache) and returns_pairs(release, getattr(config, "model_type", ""))
    if type(outputs) is tuple:
        return tuple(to_old(it, release, wants_pairs) for it in outputs)
    if hasattr(outputs, "to_tuple") and isinstance(present := outputs.get(cache_key(outputs)), Cache):
        if wants_pairs:
            vars(present).pop("_is_user_defined", None)  # `generate` takes a converted cache for the caller's
        outputs[cache_key(outputs)] = to_old(present, release, wants_pairs)
    return outputs


def _after_bos(model: Any, outputs: Any, kwargs: Any) -> Any:
    """What was generated from embeddings alone began with that token."""
    if model.config.is_encoder_decoder:
        return outputs
    if not torch.is_tensor(outputs):
        outputs.sequences = _after_bos(model, outputs.sequences, kwargs)
        return outputs
    first = kwargs.get("bos_token_id", (kwargs.get("generation_config") or model.generation_config).bos_token_id)
    return nn.functional.pad(outputs, (1, 0), value=first)


def _old_settings(model: Any, config: Any, release: Release, kwargs: Any) -> list[tuple[Any, str, Any]]:
    """sdpa fell back on eager attention to give weights, and flash attention's window was one token wider."""
    backend = getattr(config, "_attn_implementation", None)
    if backend == "sdpa" and kwargs.get("output_attentions") and release < history.NO_WEIGHTS_UNDER_SDPA:
        return [(config, "_attn_implementation", "eager")]
    if (
        backend == "flash_attention_2"
        and getattr(config, "sliding_window", None)
        and release < history.EXACT_FLASH_WINDOW
    ):
        found = list(filter(is_attention, model.modules()))
        if found and all(is_stock(it.forward) for it in found):
            holders = [it for it in found if vars(it).get("sliding_window")] or [config]
            return [(it, "sliding_window", it.sliding_window + 1) for it in holders]
    return []


def _call_layer(callee: Any, module: Any, names: tuple[str, ...], release: Release, args: Any, kwargs: Any) -> Any:
    attention = attention_in(module) or module
    is_interface = attention is module and release >= migration.NO_PAIRS
    if len(args) > 1 and "position_embeddings" not in names:
        raise CompatError(f"The parameters of {type(module).__name__} have moved. Pass these arguments by keyword.")
    kwargs = dict(zip((_INTERFACE_ORDER if is_interface else _LAYER_ORDER).split(), args, strict=False)) | kwargs
    given, hidden = upgraded(given_cache(kwargs), release), kwargs.pop("hidden_states")
    has_layer_past, kwargs = "layer_past" in kwargs, without_cache(kwargs)
    wants_present = release < migration.NO_PAIRS and bool(kwargs.get("use_cache"))
    wants_weights = kwargs.get("output_attentions")
    cache = given if isinstance(given, Cache) or (given is None and not wants_present) else Slot(given)
    kwargs[find_keyword(names) or HOST_KEYWORD] = cache
    if attention is module or is_stock(attention.forward):
        stored = stored_tokens(cache, getattr(attention, "layer_idx", None) or 0)
        if kwargs.get("position_ids") is None:
            kwargs["position_ids"] = columns_after(stored, hidden)[None]
        if kwargs.get("position_embeddings") is None and "position_embeddings" in names and stock_class(attention):
            kwargs["position_embeddings"] = stock_angles(attention, hidden, kwargs["position_ids"])
        mask = kwargs.get("attention_mask")
        if getattr(mask, "ndim", 0) == 4:
            rows = mask if mask.shape[2] in (1, hidden.shape[1]) else mask[:, :, stored : stored + hidden.shape[1]]
            mask = rows[..., : stored + hidden.shape[1]]
        kwargs["attention_mask"] = mask
    for name in ("head_mask", "layer_head_mask", "padding_mask"):
        if kwargs.get(name) is None:
            kwargs.pop(name, None)
    if attention is module:
        output, weights = callee(hidden, **kwargs)[:2]
    else:
        seen: list[Any] = []
        with attention.register_forward_hook(lambda _, __, results: seen.append(results[1])):
            output = callee(hidden, **kwargs)
        output, weights = output if torch.is_tensor(output) else output[0], seen[-1] if seen else None
    present = cache.held if isinstance(cache, Slot) else cache
    weighed, kept = (weights,) * bool(wants_weights), (present,) * wants_present
    if attention is module:
        if release >= migration.NO_PAIRS:
            return output, weights
        return (output, present, *weighed) if has_layer_past else (output, weights, present)
    if release >= migration.BARE_LAYERS:
        return output
    return (output, *kept, *weighed) if has_layer_past else (output, *weighed, *kept)
