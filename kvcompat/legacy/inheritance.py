"""Every model once inherited `generate`. One that prepares inputs for it gets it back."""

from typing import Any

from transformers import GenerationConfig, GenerationMixin, PreTrainedModel

from kvcompat.dating.origin import users_method
from kvcompat.host import capabilities
from kvcompat.host.generation import PREPARE
from kvcompat.patching import journal


def inherit_late(model: Any) -> None:
    """For a model that was built before `install`."""
    inherit(type(model))
    if getattr(model, "generation_config", None) is None and users_method(model, PREPARE):
        model.generation_config = GenerationConfig.from_model_config(model.config)


def inherit(cls: type) -> None:
    if not capabilities.withholds_generate or not users_method(cls, PREPARE):
        return
    if not any(GenerationMixin in base.__bases__ for base in cls.__mro__ if base is not PreTrainedModel):
        bases = cls.__bases__
        cls.__bases__ = (*bases, GenerationMixin)
        journal.on_undo(lambda: setattr(cls, "__bases__", bases))
