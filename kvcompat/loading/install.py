"""What `install` changes in building and loading models. `__init__` and `from_pretrained` get one wrapper each."""

from functools import partial
from typing import Any

from transformers import PreTrainedModel
from transformers.models.auto import modeling_auto
from transformers.models.auto.auto_factory import _BaseAutoModelClass

from kvcompat import history
from kvcompat.dating.origin import is_users_class
from kvcompat.dating.register import date_of_class
from kvcompat.history.releases import NEVER, Release
from kvcompat.host.version import has
from kvcompat.legacy import aliases, inheritance, scaling
from kvcompat.loading import (
    backend,
    building,
    checkpoints,
    classes,
    configs,
    decorators,
    dtype,
    pipelines,
    remote,
    saved_heads,
    text,
    tokenizers,
    tying,
)
from kvcompat.patching import journal

_LOADS_SAVED_DTYPE = history.LOADS_SAVED_DTYPE if has(history.LOADS_SAVED_DTYPE) else NEVER


def install() -> None:
    for part in (
        building,
        backend,
        checkpoints,
        classes,
        configs,
        decorators,
        pipelines,
        remote,
        saved_heads,
        text,
        tokenizers,
        tying,
    ):
        part.install()
    journal.wrap(PreTrainedModel, "__init__", _constructor)
    journal.wrap(PreTrainedModel, "post_init", _finishing)
    journal.wrap(PreTrainedModel, "from_pretrained", _loader)
    if not has(history.BUILDS_SAVED_DTYPE):
        return
    for auto in vars(modeling_auto).values():  # each has its own copy of both methods
        if isinstance(auto, type) and issubclass(auto, _BaseAutoModelClass):
            journal.wrap(auto, "from_pretrained", partial(_auto_builder, _LOADS_SAVED_DTYPE))
            journal.wrap(auto, "from_config", partial(_auto_builder, history.BUILDS_SAVED_DTYPE))


def _constructor(original: Any) -> Any:
    def __init__(model: Any, *args: Any, **kwargs: Any) -> None:
        classes.adapt_ancestry(type(model))
        building.note_model(model)
        inheritance.inherit(type(model))
        original(model, *args, **kwargs)

    return __init__


def _finishing(original: Any) -> Any:
    def post_init(model: Any) -> None:
        original(model)
        aliases.keep_on_its_devices(model)
        backend.suit_experts(model)
        if is_users_class(type(model)) and not is_users_class(type(model.config)):
            scaling.refuse_unscaled(model, model.config, date_of_class(type(model)).last)

    return post_init


def _loader(original: Any) -> Any:
    def from_pretrained(cls: type, *args: Any, **kwargs: Any) -> Any:
        with building.outside_any_build(), tying.in_load(kwargs):
            if has(history.LOADS_ON_META_DEVICE):
                checkpoints.translate_keywords(kwargs)
            return dtype.build(partial(saved_heads.load, partial(original, cls, *args)), kwargs, _LOADS_SAVED_DTYPE)

    return from_pretrained


def _auto_builder(changed_in: Release, original: Any) -> Any:
    def build(cls: type, *args: Any, **kwargs: Any) -> Any:
        return dtype.build(partial(original, cls, *args), kwargs, changed_in)

    return build
