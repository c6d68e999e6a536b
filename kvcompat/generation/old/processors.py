"""Logits processors and stopping criteria, for loops that build them from a generation config."""

from typing import Any

from transformers import (
    GenerationConfig,
    GenerationMixin,
    LogitsProcessorList,
    MaxLengthCriteria,
    MaxTimeCriteria,
    StoppingCriteriaList,
)

from kvcompat.dating.callers import users_caller
from kvcompat.dating.functions import Method
from kvcompat.dating.register import date_of_frame
from kvcompat.generation.settings import dated_call
from kvcompat.history.defaults import default
from kvcompat.host import capabilities
from kvcompat.host import generation as host
from kvcompat.host.version import RELEASE
from kvcompat.legacy.attributes import revive
from kvcompat.patching import journal

_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff")
_PER_ROW = "criteria.answer_per_row"
_SKIPS_PADDING = "generate.penalties_skip_padding"
_ALSO_READ = ("num_beams", "eos_token_id", "renormalize_logits")


def install() -> None:
    warping = _warping(getattr(GenerationMixin, "_get_logits_warper", None))
    revive(GenerationMixin, "_get_logits_warper", warping, replaces=True)
    journal.wrap(GenerationMixin, "_get_logits_processor", _processing)
    journal.wrap(GenerationMixin, "_get_stopping_criteria", _stopping)
    if default(_PER_ROW, RELEASE):
        for cls in (StoppingCriteriaList, MaxLengthCriteria, MaxTimeCriteria):
            journal.wrap(cls, "__call__", _answering_once)


def _answering_once(original: Method) -> Method:
    """Criteria answered with one bool for the whole batch."""

    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        answer, frame = original(self, *args, **kwargs), users_caller()
        return answer if frame is None or default(_PER_ROW, date_of_frame(frame).last) else bool(answer.all())

    return __call__


def _warping(original: Method | None) -> Method:
    build = GenerationMixin._get_logits_processor

    def _get_logits_warper(self: Any, generation_config: Any, device: Any = None) -> LogitsProcessorList:
        if original is not None:
            config = generation_config if users_caller() is None else host.completed(self, generation_config)
            return original(self, config, *((device or self.device,) if capabilities.warper_takes_device else ()))
        sampling = GenerationConfig()
        for name in (*_SAMPLING, *_ALSO_READ):
            setattr(sampling, name, getattr(generation_config, name, None))
        sampling.do_sample = True
        config = host.completed(self, sampling)
        return build(self, config, 1, None, None, LogitsProcessorList(), device=device or self.device)

    return _get_logits_warper


def _processing(original: Method) -> Method:
    def _get_logits_processor(self: Any, generation_config: Any, *args: Any, **kwargs: Any) -> Any:
        if (frame := users_caller()) is not None:
            generation_config = host.completed(self, generation_config)
            # The sampling processors have joined this list, and a caller that asks for them too would apply both.
            if "_get_logits_warper" in frame.f_code.co_names and date_of_frame(frame).is_old:
                generation_config.do_sample = False
            if capabilities.warper_takes_device and len(args) < 5:
                kwargs.setdefault("device", self.device)
        call, given = dated_call.get(), kwargs.get("model_kwargs")
        if given and call and default(_SKIPS_PADDING, RELEASE) and not default(_SKIPS_PADDING, call.date.last):
            kwargs["model_kwargs"] = {name: it for name, it in given.items() if not name.endswith("attention_mask")}
        return original(self, generation_config, *args, **kwargs)

    return _get_logits_processor


def _stopping(original: Method) -> Method:
    def _get_stopping_criteria(self: Any, generation_config: Any, *args: Any, **kwargs: Any) -> Any:
        if users_caller() is not None and not hasattr(generation_config, "_eos_token_tensor"):
            generation_config = host.completed(self, generation_config)
            generation_config._eos_token_tensor = None  # such a loop looks for the EOS itself
        return original(self, generation_config, *args, **kwargs)

    return _get_stopping_criteria
