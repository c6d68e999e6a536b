"""The attention backend that a model is built with when none is named."""

from typing import Any

from transformers import PreTrainedModel

from kvcompat.host.families import RUNS_SDPA
from kvcompat.host.loading import CHECKS_BACKEND_IN_CONSTRUCTOR
from kvcompat.legacy.journal import journal
from kvcompat.models.authorship import is_old
from kvcompat.process import process


def restore() -> None:
    if CHECKS_BACKEND_IN_CONSTRUCTOR:
        journal.wrap(PreTrainedModel, "_sdpa_can_dispatch", _reading_flag_from_class)
        journal.wrap(PreTrainedModel, "_check_and_adjust_attn_implementation", _defaulting_to_eager)
    elif hasattr(PreTrainedModel, "_check_and_enable_sdpa"):
        journal.wrap(PreTrainedModel, "_check_and_enable_sdpa", _staying_eager)


def _ran_eager(config: Any) -> bool:
    """In half precision, the two backends differ by enough to change tokens."""
    first = RUNS_SDPA.get(config.model_type)
    return bool(first and process.written_for and process.written_for < first)


def _defaulting_to_eager(original: Any) -> Any:
    def choose(model: Any, attn_implementation: str | None, *args: Any, **kwargs: Any) -> Any:
        return original(model, attn_implementation or ("eager" if _ran_eager(model.config) else None), *args, **kwargs)

    return choose


def _staying_eager(original: Any) -> Any:
    def _check_and_enable_sdpa(cls: type, config: Any, hard_check_only: bool = False) -> Any:
        is_settled = is_old(cls) if hard_check_only else _ran_eager(config)  # as `_reading_flag_from_class` has it
        return config if is_settled else original(cls, config, hard_check_only)

    return _check_and_enable_sdpa


def _reading_flag_from_class(original: Any) -> Any:
    """Only the outermost class was asked, and no instance of it."""

    def _sdpa_can_dispatch(model: Any, *args: Any, **kwargs: Any) -> bool:
        is_property_of_a_part = not hasattr(model, "_supports_sdpa")  # which is not built yet
        shares_config = model.config._attn_implementation == "sdpa" and is_old(type(model))
        return is_property_of_a_part or shares_config or original(model, *args, **kwargs)

    return _sdpa_can_dispatch
