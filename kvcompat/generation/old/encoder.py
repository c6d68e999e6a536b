"""The method with which `generate` runs an encoder. Prompt tuning wraps it."""

from collections.abc import Callable
from typing import Any

from transformers import GenerationMixin

from kvcompat.dating.functions import parameters_of
from kvcompat.dating.origin import users_method
from kvcompat.legacy.attributes import revive
from kvcompat.patching import journal

_OLD, _NEW = "_prepare_encoder_decoder_kwargs_for_generation", "_prepare_text_encoder_decoder_kwargs_for_generation"


def install() -> None:
    if hasattr(GenerationMixin, _NEW) and not hasattr(GenerationMixin, _OLD):
        revive(GenerationMixin, _OLD, _with_optional_config(getattr(GenerationMixin, _NEW)))
        journal.wrap(GenerationMixin, _NEW, _deferring)


def _with_optional_config(original: Callable[..., Any]) -> Callable[..., Any]:
    def _prepare_encoder_decoder_kwargs_for_generation(
        self: Any, inputs_tensor: Any, model_kwargs: Any, model_input_name: Any = None, generation_config: Any = None
    ) -> Any:
        return original(
            self, inputs_tensor, model_kwargs, model_input_name, generation_config or self.generation_config
        )

    return _prepare_encoder_decoder_kwargs_for_generation


def _deferring(original: Callable[..., Any]) -> Callable[..., Any]:
    def prepare(self: Any, inputs_tensor: Any, model_kwargs: Any, model_input_name: Any, generation_config: Any) -> Any:
        arguments = inputs_tensor, model_kwargs, model_input_name, generation_config
        if (own := users_method(self, _OLD)) is None:
            return original(self, *arguments)
        return getattr(self, _OLD)(*arguments[: 3 + ("generation_config" in parameters_of(own))])

    return prepare
