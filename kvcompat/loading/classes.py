"""Adapt each model class once, when it is first built. Stock families are imported only when they are used."""

import inspect
from typing import Any
from weakref import WeakSet

from transformers import PreTrainedModel

from kvcompat.bridge.run import other_families
from kvcompat.dating.origin import defines, descendants
from kvcompat.host import capabilities
from kvcompat.host.generation import CACHE_KEYWORD
from kvcompat.host.structure import family_of_class
from kvcompat.loading import tying
from kvcompat.patching import journal

_adapted: WeakSet[type] = WeakSet()


def install() -> None:
    journal.on_undo(_adapted.clear)
    for cls in descendants(PreTrainedModel):  # they may have instances already
        _adapt(cls)


def adapt_ancestry(model_class: type) -> None:
    for cls in reversed(model_class.__mro__):
        if issubclass(cls, PreTrainedModel):
            _adapt(cls)


def _adapt(cls: Any) -> None:
    if cls in _adapted:
        return
    _adapted.add(cls)
    other_families.adapt(cls)
    if capabilities.loads_on_meta_device:
        tying.adapt(cls)
    if vars(cls).get("_supports_flash_attn_2") and not getattr(cls, "_supports_flash_attn", True):
        journal.set(cls, "_supports_flash_attn", True)
    if CACHE_KEYWORD == "cache" and _takes_old_keyword(cls):
        journal.set(cls, "__call__", _renaming_cache(cls))


def _takes_old_keyword(cls: Any) -> bool:
    if not defines(cls, "forward") or defines(cls, "__call__"):
        return False
    is_bridges = family_of_class(cls) is not None
    parameters = inspect.signature(cls.forward).parameters
    return not is_bridges and "past_key_values" in parameters and "cache" not in parameters


def _renaming_cache(cls: Any) -> Any:
    """A stock wrapper passes `cache`, which an old forward's `**kwargs` would swallow."""

    def __call__(model: Any, *args: Any, **kwargs: Any) -> Any:
        if "cache" in kwargs and kwargs.get("past_key_values") is None:
            kwargs["past_key_values"] = kwargs.pop("cache")
        return super(cls, model).__call__(*args, **kwargs)

    return __call__
