"""Adapt each model class once, when it is first built. Stock families are imported only when they are used."""

import inspect
from typing import Any
from weakref import WeakSet

from transformers import PreTrainedModel

from kvcompat import history
from kvcompat.bridge.families import FAMILIES
from kvcompat.dating.origin import defines, descendants
from kvcompat.host.generation import CACHE_KEYWORD
from kvcompat.host.version import has
from kvcompat.journal import journal
from kvcompat.models import other_families, tying

_adapted: WeakSet[type] = WeakSet()


def restore() -> None:
    journal.on_undo(_adapted.clear)
    journal.wrap(PreTrainedModel, "__init__", _adapting)
    for cls in descendants(PreTrainedModel):  # they may have instances already
        _adapt(cls)


def _adapting(original: Any) -> Any:
    def __init__(model: Any, *args: Any, **kwargs: Any) -> None:
        for cls in reversed(type(model).__mro__):
            if issubclass(cls, PreTrainedModel):
                _adapt(cls)
        original(model, *args, **kwargs)

    return __init__


def _adapt(cls: Any) -> None:
    if cls in _adapted:
        return
    _adapted.add(cls)
    other_families.adapt(cls)
    if has(history.LOADS_ON_META_DEVICE):
        tying.adapt(cls)
    if CACHE_KEYWORD == "cache" and _takes_old_keyword(cls):
        journal.set(cls, "__call__", _renaming_cache(cls))


def _takes_old_keyword(cls: Any) -> bool:
    if not defines(cls, "forward") or defines(cls, "__call__"):
        return False
    is_bridges = issubclass(cls, tuple(family.decoder_class for family in FAMILIES))
    parameters = inspect.signature(cls.forward).parameters
    return not is_bridges and "past_key_values" in parameters and "cache" not in parameters


def _renaming_cache(cls: Any) -> Any:
    """A stock wrapper passes `cache`, which an old forward's `**kwargs` would swallow."""

    def __call__(model: Any, *args: Any, **kwargs: Any) -> Any:
        if "cache" in kwargs and kwargs.get("past_key_values") is None:
            kwargs["past_key_values"] = kwargs.pop("cache")
        return super(cls, model).__call__(*args, **kwargs)

    return __call__
