"""Decorators that let transformers call an old attention forward, layer forward or hook."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from kvcompat import history
from kvcompat.errors import CompatError
from kvcompat.helpers.cache import read_layer, write_layer
from kvcompat.helpers.callers import attention_in, index_of, is_attention, is_called_by_host, mark_migrated, owner_of
from kvcompat.helpers.masks import additive_mask, padding_only
from kvcompat.helpers.members import restored
from kvcompat.helpers.past import stored_tokens, upgraded
from kvcompat.history import CACHE_KEYWORDS, migration
from kvcompat.history.releases import Release, parse
from kvcompat.host.cache import Cache, given_cache
from kvcompat.ops.masks import columns_after

Function = Callable[..., Any]


class Slot(Cache):
    """One layer's entry, on its way from an old decoder through a stock layer."""

    def __init__(self, held: Any) -> None:
        self.held = held
        self.layers: list[Any] = []

    def update(self, keys: torch.Tensor, values: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if self.held is not None:
            keys, values = torch.cat([self.held[0], keys], dim=-2), torch.cat([self.held[1], values], dim=-2)
        self.held = keys, values
        return self.held

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return 0 if self.held is None else self.held[0].shape[-2]


def cache_position(stored: int, new: torch.Tensor, position_ids: Any, has_evicted: bool) -> torch.Tensor:
    """The slots of the new tokens. After an eviction `generate` went on counting, as the positions do."""
    return position_ids.amax(0) if has_evicted and position_ids is not None else columns_after(stored, new)


def _has_evicted(cache: Any, stored: int, ahead: int) -> bool:
    """`ahead` is how many tokens of this step the cache has counted already."""
    return getattr(cache, "_seen_tokens", 0) - ahead > stored


def _old_mask(form: str, mask: Any, hidden: torch.Tensor, cache: Any, index: int, columns: torch.Tensor) -> Any:
    if form == "padding":
        return padding_only(mask, hidden)
    queries = hidden.shape[1]
    stored = cache.get_usable_length(queries, index) if hasattr(cache, "key_cache") else stored_tokens(cache, index)
    mask = additive_mask(mask, hidden, cache, index)
    if hasattr(cache, "key_cache") and mask.shape[-1] != stored + queries:  # it was sized by the first layer
        past = mask[..., : min(stored, mask.shape[-1] - queries)]
        mask = torch.cat([torch.nn.functional.pad(past, (0, stored - past.shape[-1])), mask[..., -queries:]], dim=-1)
    if form == "square":  # the rows are picked by their slots
        return torch.nn.functional.pad(mask, (0, 0, int(columns[0]), 0))
    return mask


def old_attention(written_for: str, *, pairs: bool = False, mask: str = "additive") -> Callable[[Function], Function]:
    """`pairs`: it takes and returns its own (key, value). `mask`: "additive", "padding", "square" or "given"."""
    release = parse(written_for)

    def result(outputs: Any, weights: Any) -> Any:
        return outputs if release >= history.PLURAL_KEYWORD else (outputs[0], weights, *outputs[3:])

    return functools.partial(_adapted, release, pairs, mask, result)


def old_layer(
    written_for: str, *, pairs: bool = False, mask: str = "additive", keeps_tuple: bool = False
) -> Callable[[Function], Function]:
    """As `old_attention`. `keeps_tuple`: the layers of this family still return a tuple."""

    def result(outputs: Any, weights: Any) -> Any:
        return outputs if torch.is_tensor(outputs) else (outputs[0], weights) if keeps_tuple else outputs[0]

    return functools.partial(_adapted, parse(written_for), pairs, mask, result)


def _adapted(release: Release, pairs: bool, form: str, result: Function, forward: Function) -> Function:
    mark_migrated(forward)
    parameters = inspect.signature(forward).parameters
    names = [name for name, it in parameters.items() if it.kind in (it.POSITIONAL_OR_KEYWORD, it.KEYWORD_ONLY)]
    required = {name: None for name in names if parameters[name].default is inspect.Parameter.empty}
    takes_any = any(it.kind is it.VAR_KEYWORD for it in parameters.values())
    keyword = next(name for name in CACHE_KEYWORDS if name in names)
    later = {"cache_position": history.CACHE_POSITION, "position_embeddings": migration.ANGLES_FROM_MODEL}

    @functools.wraps(forward)
    def adapted(*args: Any, **kwargs: Any) -> Any:
        module = restored(owner_of(args), release)
        if not is_called_by_host(kwargs):
            return forward(*args, **kwargs)
        given = dict(zip(names, args, strict=False)) | kwargs
        cache = upgraded(given_cache(given), release, by_host=True)
        given = {name: value for name, value in given.items() if name not in CACHE_KEYWORDS}
        hidden = next(value for value in (given.get("hidden_states"), *args) if torch.is_tensor(value))
        if not given.keys() & {name for name in names[:2] if torch.is_tensor(given.get(name))}:
            given[names[len(args)]] = given.pop("hidden_states")
        config = getattr(module, "config", None) or getattr(attention_in(module), "config", None)
        given.setdefault("output_attentions", getattr(config, "output_attentions", False))
        given["use_cache"] = cache is not None
        if isinstance(cache, Slot):
            given[keyword] = cache.held
        else:
            index = 0 if cache is None else index_of(module)
            stored = stored_tokens(cache, index)
            if given.get("cache_position") is None:
                has_evicted = _has_evicted(cache, stored, hidden.shape[1] if index else 0)
                given["cache_position"] = cache_position(stored, hidden, given.get("position_ids"), has_evicted)
            if form != "given" and not (getattr(config, "_attn_implementation", None) or "").startswith("flash"):
                mask = given.get("attention_mask")
                given["attention_mask"] = _old_mask(form, mask, hidden, cache, index, given["cache_position"])
            given[keyword] = read_layer(cache, index) if pairs else cache

        passed = (name for name in given if name in names or (takes_any and release >= later.get(name, release)))
        outputs = forward(**required | {name: given[name] for name in passed})
        rest = () if torch.is_tensor(outputs) else [it for it in outputs[1:] if it is not None]
        present = next((it for it in rest if not torch.is_tensor(it)), None)
        if isinstance(cache, Slot):
            cache.held = present
        elif pairs:
            write_layer(cache, index, present)
        elif isinstance(present, Cache) and present is not cache:
            raise CompatError(f"{forward.__qualname__} returns another cache than it was given. Update that in place.")
        return result(outputs, next(filter(torch.is_tensor, rest), None))

    return adapted


def old_init(constructor: Function) -> Function:
    """Lets transformers build an attention module or a layer whose constructor takes no `layer_idx`."""

    @functools.wraps(constructor)
    def adapted(self: Any, *args: Any, layer_idx: int | None = None, **kwargs: Any) -> None:
        if is_called_by_host({}) and len(args) == 2:
            layer_idx, args = args[-1], args[:-1]
        constructor(self, *args, **kwargs)
        if layer_idx is not None:
            (attention_in(self) or self).layer_idx = layer_idx

    return adapted


def old_hook(hook: Function, written_for: str) -> Function:
    """A forward hook or pre-hook that sees a stock layer's or attention's keywords and results as they were."""
    return functools.partial(_run_hook, hook, parse(written_for))


def _run_hook(hook: Function, release: Release, module: Any, args: Any, *rest: Any) -> Any:
    is_layer = attention_in(module) is not None
    if not (is_layer or is_attention(module) or hasattr(module, "layer_idx")) or not is_called_by_host({}):
        return hook(module, args, *rest)
    restored(module, release)
    results = list(rest)
    has_keywords = bool(results) and type(results[0]) is dict
    kwargs = results.pop(0) if has_keywords else {}
    cache, old = upgraded(given_cache(kwargs), release, by_host=True), dict(kwargs)
    if has_keywords:
        hidden, index = args[0] if args else kwargs["hidden_states"], index_of(module)
        new = hidden.shape[1]
        stored = max(stored_tokens(cache, index) - (new if results else 0), 0)
        has_evicted = _has_evicted(cache, stored, new if index or results else 0)
        old.setdefault("cache_position", cache_position(stored, hidden, kwargs.get("position_ids"), has_evicted))
        if "layer_past" not in old:
            old["past_key_values" if release >= history.PLURAL_KEYWORD else "past_key_value"] = cache
    added = old.keys() - kwargs.keys()
    is_wrapped = bool(results) and is_layer and torch.is_tensor(results[0]) and release < migration.BARE_LAYERS
    is_longer = bool(results) and not is_layer and release < migration.NO_PAIRS
    results = [(results[0],)] if is_wrapped else [(*results[0], cache)] if is_longer else results
    changed = hook(module, args, *[old] * has_keywords, *results)
    if results:
        return changed if changed is None else changed[0] if is_wrapped else changed[:2] if is_longer else changed
    if not has_keywords:
        return changed
    args, old = changed or (args, old)
    return args, {name: value for name, value in old.items() if name not in added}
