"""Tuple caches for the stock models that the host has to run with a cache of its own, such as encoder-decoders."""

import inspect
import re
import sys
from collections.abc import Callable, Container
from functools import cache, lru_cache, partial
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from kvcompat.bridge import state
from kvcompat.bridge.call import fits
from kvcompat.bridge.calls import padding
from kvcompat.bridge.detect.usage import Usage
from kvcompat.bridge.families import families_behind
from kvcompat.bridge.run import other_layouts, stock_cache
from kvcompat.caches.forms import is_pairs
from kvcompat.caches.ownership import CallersCache, ownership_for
from kvcompat.caches.pairs import PairCache, Slot, length_of
from kvcompat.dating.dates import CURRENT, Date
from kvcompat.dating.functions import named, parameter_names
from kvcompat.dating.origin import users_function, users_methods
from kvcompat.errors import CompatError
from kvcompat.history.families import first_returning_cache
from kvcompat.host.cache import CACHE_KEYWORDS, HAS_CACHE_CLASSES, Cache, find_keyword, given_cache, without_cache
from kvcompat.host.compiler import is_compiling
from kvcompat.host.outputs import as_asked, option, rebuilt
from kvcompat.host.structure import returns_cache
from kvcompat.host.version import VERSION
from kvcompat.patching import journal


def adapt(cls: type) -> None:
    home = cls.__module__.split(".")
    if home[:2] != ["transformers", "models"] or "forward" not in vars(cls):
        return
    if any(cls in (family.decoder_class, family.head_class) for family in families_behind(cls)):
        return
    forward = vars(cls)["forward"]
    if (
        _takes_cache_objects(cls.__module__)
        and not users_function(forward)
        and find_keyword(inspect.signature(forward).parameters)
    ):
        journal.wrap(cls, "forward", partial(_wrap, home[2]))


def _takes_cache_objects(module: str) -> bool:
    return not vars(sys.modules[module]).keys().isdisjoint(("DynamicCache", "EncoderDecoderCache"))


def _wrap(family: str, original: Callable[..., Any]) -> Callable[..., Any]:
    run = with_any_cache(family, original)

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return original(self, *args, **kwargs) if is_compiling() else state.by_keyword(run, self, *args, **kwargs)

    return forward


@lru_cache(maxsize=64)
def _read(original: Callable[..., Any]) -> tuple[tuple[str, ...], bool]:
    return parameter_names(original), "create_causal_mask" in inspect.unwrap(original).__code__.co_names


def with_any_cache(family: str, original: Callable[..., Any], bridged: Container[Any] = ()) -> Callable[..., Any]:
    """A stock forward that takes and gives the forms of its caller's date. `bridged` modules need no check."""
    names, builds_mask = _read(original)
    keyword, module = find_keyword(names) or "", original.__module__
    place = names.index(keyword)

    def run(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = args[place] if len(args) > place else given_cache(kwargs)
        if builds_mask and (mask := padding.covering_cache(arguments := named(names, args, kwargs))) is not None:
            args, kwargs = (), {**arguments, "attention_mask": mask}
        is_native = given is not None and stock_cache.takes(given)
        if isinstance(given, Cache) and not (is_pairs(given) or is_native) and _is_under_way(given):
            return original(self, *args, **kwargs)
        if (given is None and _only_encodes(self)) or _is_wrapper(self):
            if type(given) in (tuple, list) and given and HAS_CACHE_CLASSES:  # a wrapper may ask for its length
                args, kwargs = (), without_cache(named(names, args, kwargs)) | {keyword: PairCache.of_tuples(given)}
            return original(self, *args, **kwargs)
        if not is_native:
            _refuse_old_attention(self, module, bridged)
        caller, change = state.date_for(self), first_returning_cache(family)
        if not (is_pairs(given) or is_native or (given is None and _returns_pairs(self, family, caller))):
            return original(self, *args, **kwargs)
        arguments, host = without_cache(named(names, args, kwargs)), partial(original, self)
        if is_native or (given is None and not caller.is_old):
            return stock_cache.run(host, keyword, arguments, given, caller, ownership_for(caller, change), change)
        return _run(self, family, given, arguments, host, keyword, caller)

    return run if _takes_cache_objects(module) else original


def _is_under_way(cache: Any) -> bool:
    try:
        length = cache.get_seq_length()
    except (ValueError, NotImplementedError):  # it holds recurrent states only
        return True
    return not isinstance(length, int) or length > 0  # reading a static cache's would wait for the device


def _only_encodes(model: Any) -> bool:
    if "encoder" in model._modules:  # BERT and its kin, or a whole encoder-decoder
        return not getattr(model.config, "is_decoder", False)
    return not getattr(model, "is_decoder", True)


def _is_wrapper(model: Any) -> bool:
    """Whether it hands the cache on to a model within it, which knows better what to do with it."""
    parts = [part for part in model._modules.values() if part is not None and not isinstance(part, nn.ModuleList)]
    return any(
        (isinstance(part, PreTrainedModel) and _takes_cache(type(part).forward)) or _is_wrapper(part) for part in parts
    )


@cache
def _takes_cache(forward: Any) -> bool:
    return find_keyword(inspect.signature(forward).parameters) is not None


def _returns_pairs(model: Any, family: str, caller: Date) -> bool:
    is_from_pairs = returns_cache(family) and caller.may_be_before(first_returning_cache(family))
    return is_from_pairs and state.is_bridged(model, caller)


def _run(
    model: Any, family: str, given: Any, arguments: dict[str, Any], host: Callable[..., Any], keyword: str, caller: Date
) -> Any:
    change = first_returning_cache(family)
    callers_cache = CallersCache(
        given, ownership_for(caller, change), change, partial(fits, arguments), insists=caller is CURRENT, caller=caller
    )
    slots = callers_cache.start.slots

    use_cache = option(model, arguments, "use_cache", False)
    if not (slots or use_cache):
        return host(**arguments)
    # A cache that the model made itself would drop what leaves a sliding window, and tuples cannot count that.
    is_made_here = slots or getattr(model.config, "sliding_window", None)
    working = other_layouts.to_host(model, slots, arguments.get("encoder_hidden_states")) if is_made_here else None
    outputs = host(**{**arguments, keyword: working, "use_cache": True, "return_dict": True})
    returned = outputs.get(keyword)
    after = other_layouts.from_host(returned) if isinstance(returned, Cache) else list(returned or ())
    result = None
    is_kept = any(slot is not None for slot in after)  # not by an encoder, nor under gradient checkpointing
    if slots or is_kept:
        _check_growth(model, slots, after)
    if use_cache and is_kept:
        result = callers_cache.settle(PairCache(after, 0))
    outputs = rebuilt(outputs, **{keyword: result})
    return as_asked(model, arguments, outputs)


def _check_growth(model: Any, before: list[Slot], after: list[Slot]) -> None:
    if before and len(before) != len(after) and after:
        raise CompatError(f"This cache has {len(before)} layers, but {type(model).__name__} has {len(after)}.")
    lengths = zip(map(length_of, before or [None] * len(after)), map(length_of, after), strict=False)
    may_skip_layers = model.training and getattr(model, "layerdrop", 0)
    if not may_skip_layers and (not after or any(now <= then for then, now in lengths)):
        raise CompatError(
            f"A layer of {type(model).__name__} did not use the cache, so the result would ignore it. Turn gradient "
            "checkpointing off, and check that the cache has one entry for each layer."
        )


def _refuse_old_attention(model: Any, module: str, bridged: Container[Any]) -> None:
    """Such code would get no cache, or a mask that it cannot read, and often no error."""
    parts = [part for part in model.modules() if part is not model and part not in bridged]
    checked = set()
    for part, forward in zip(parts, users_methods(parts, "forward"), strict=True):
        if forward is None or forward in checked:
            continue
        checked.add(forward)
        usage = Usage(forward, part)
        if usage.is_migrated or not (usage.cache_keywords and (usage.uses_cache_methods or usage.reads_pair)):
            continue
        if not (usage.uses_cache_methods and usage.cache_keywords & _layer_keywords(module)):
            raise CompatError(
                f"{forward.__qualname__} takes the cache in a way that {type(model).__name__} of transformers "
                f"{VERSION} does not pass it. kvcompat translates only the self-attention of a decoder. Make that "
                "forward take the arguments of the stock one, or run it on its own release."
            )


@cache
def _layer_keywords(module: str) -> set[str]:
    """The names under which a modeling file's layers take the cache. Its classes may have been patched since."""
    source = inspect.getsource(sys.modules[module])
    return {keyword for keyword in CACHE_KEYWORDS if re.search(rf"\b{keyword}\.update\(|\b{keyword}: ", source)}
