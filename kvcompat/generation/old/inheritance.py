"""Every model once inherited `generate`. One that prepares inputs for it gets it back."""

from typing import Any

from transformers import GenerationConfig, GenerationMixin, PreTrainedModel

from kvcompat import history
from kvcompat.dating.origin import users_method
from kvcompat.generation.conventions import PREPARE
from kvcompat.host.version import has
from kvcompat.journal import journal


def restore() -> None:
    def constructing(original: Any) -> Any:
        def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
            _inherit(type(self))
            original(self, *args, **kwargs)

        return __init__

    if has(history.GENERATE_NOT_INHERITED):
        journal.wrap(PreTrainedModel, "__init__", constructing)


def restore_for(model: Any) -> None:
    """For a model that was built before `install`."""
    _inherit(type(model))
    if getattr(model, "generation_config", None) is None and users_method(model, PREPARE):
        model.generation_config = GenerationConfig.from_model_config(model.config)


def _inherit(cls: type) -> None:
    if not has(history.GENERATE_NOT_INHERITED) or not users_method(cls, PREPARE):
        return
    if not any(GenerationMixin in base.__bases__ for base in cls.__mro__ if base is not PreTrainedModel):
        bases = cls.__bases__
        cls.__bases__ = (*bases, GenerationMixin)
        journal.on_undo(lambda: setattr(cls, "__bases__", bases))
