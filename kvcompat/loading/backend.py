"""The attention backend that a model is built with, which once only the outermost class was asked about."""

from typing import Any

from transformers import PreTrainedModel

from kvcompat import history
from kvcompat.dating.callers import caller_date
from kvcompat.history.families import first_running_sdpa
from kvcompat.host import capabilities
from kvcompat.loading.authorship import may_be_old
from kvcompat.patching import journal


def install() -> None:
    if capabilities.checks_backend_in_constructor:
        journal.wrap(PreTrainedModel, "_check_and_adjust_attn_implementation", _choosing_as_before)
    elif hasattr(PreTrainedModel, "_check_and_enable_sdpa"):
        journal.wrap(PreTrainedModel, "_check_and_enable_sdpa", _checking_as_before)


def _ran_eager(config: Any) -> bool:
    """In half precision, the two backends differ by enough to change tokens."""
    return caller_date().is_before(first_running_sdpa(config.model_type))


def _choosing_as_before(original: Any) -> Any:
    def choose(model: Any, attn_implementation: str | None, *args: Any, **kwargs: Any) -> Any:
        if attn_implementation in (None, "sdpa") and not hasattr(model, "_supports_sdpa"):
            return "sdpa"  # a property that asks a part which is not built yet. Read from the class, it was true
        if attn_implementation == "sdpa" and may_be_old(type(model)) and not model._supports_sdpa:
            return "sdpa"  # the config is shared with a model that has it
        return original(model, attn_implementation or ("eager" if _ran_eager(model.config) else None), *args, **kwargs)

    return choose


def _checking_as_before(original: Any) -> Any:
    def _check_and_enable_sdpa(cls: type, config: Any, hard_check_only: bool = False) -> Any:
        is_settled = may_be_old(cls) if hard_check_only else _ran_eager(config)
        return config if is_settled else original(cls, config, hard_check_only)

    return _check_and_enable_sdpa


def suit_experts(model: Any) -> None:
    """The kernel that experts now run on by default takes only sizes that are a multiple of 16 bytes."""
    if getattr(model.config, "_experts_implementation", None) not in ("auto", "grouped_mm"):
        return
    sizes = (size for weight in model.parameters() if weight.dim() == 3 for size in weight.shape[1:])
    if any(size % 8 for size in sizes) and caller_date().is_before(history.VERSION_FIVE):
        model.config._experts_implementation = "eager"
