"""What `pipeline` does for an old caller that does not say: its dtype, its generation settings and its prompt."""

import inspect
import sys
from typing import Any

import torch
from transformers import GenerationConfig

from kvcompat.dating.callers import caller_date
from kvcompat.dating.dates import Date
from kvcompat.dating.functions import Method, named
from kvcompat.history.defaults import default
from kvcompat.host.loading import DTYPE_KEYWORD
from kvcompat.host.version import RELEASE
from kvcompat.legacy.imports.install import for_each_module
from kvcompat.patching import journal

_MODULE = "transformers.pipelines"
_DTYPE, _HAS_OWN, _ADDS_TOKENS = "pipeline.dtype", "pipeline.has_own_settings", "pipeline.adds_special_tokens"
_READS_TASK = "pipeline.reads_task_settings"
#: On a pipeline whose builder's date leaves some of this open: that date, and the settings that it has named.
_UNSURE = "_kvcompat_unsure"


def install() -> None:
    for_each_module(_equip)


def _equip(name: str) -> None:
    if name != _MODULE:
        return
    module = sys.modules[name]
    journal.wrap(module.Pipeline, "__init__", _building)
    journal.wrap(module.Pipeline, "__call__", _refusing_to_guess)
    if default(_DTYPE, RELEASE):
        journal.wrap(module, "pipeline", _in_old_dtype)
        if "pipeline" in vars(root := sys.modules["transformers"]):
            journal.set(root, "pipeline", module.pipeline)


def _in_old_dtype(original: Method) -> Method:
    def pipeline(*args: Any, **kwargs: Any) -> Any:
        kwargs, date = named(tuple(inspect.signature(original).parameters), args, kwargs), caller_date()
        is_named = {"dtype", "torch_dtype"} & {*kwargs, *(kwargs.get("model_kwargs") or ())}
        if is_named or isinstance(kwargs.get("model"), torch.nn.Module) or not date.is_old:
            return original(**kwargs)
        built = original(**kwargs, **{DTYPE_KEYWORD: default(_DTYPE, date.last)})
        if built.model.dtype != torch.get_default_dtype():
            date.default(_DTYPE, "the dtype of a pipeline's model")
        return built

    return pipeline


def _building(original: Method) -> Method:
    def __init__(pipe: Any, *args: Any, **kwargs: Any) -> None:
        date = caller_date()
        if date.is_old and default(_HAS_OWN, RELEASE) and not default(_HAS_OWN, date.last):
            pipe._default_generation_config = GenerationConfig()
        original(pipe, *args, **kwargs)
        if not date.is_old:
            return
        if default(_READS_TASK, date.last) and not default(_READS_TASK, RELEASE):
            _read_task_settings(pipe)
        if _writes_on(pipe) and not default(_ADDS_TOKENS, date.last):
            pipe._preprocess_params.setdefault("add_special_tokens", False)
        if date.release is None:
            vars(pipe)[_UNSURE] = date, set(kwargs)

    return __init__


def _writes_on(pipe: Any) -> bool:
    return isinstance(pipe, sys.modules[_MODULE].TextGenerationPipeline)


def _read_task_settings(pipe: Any) -> None:
    """Such as GPT-2's, which samples up to 50 tokens."""
    settings = dict((vars(pipe.model.config).get("task_specific_params") or {}).get(pipe.task, {}))
    if settings and hasattr(pipe, "_generate_kwargs"):
        pipe.prefix = settings.pop("prefix", pipe.prefix)
        pipe._generate_kwargs = settings | pipe._generate_kwargs


def _refusing_to_guess(original: Method) -> Method:
    def __call__(pipe: Any, *args: Any, **kwargs: Any) -> Any:
        if _UNSURE in vars(pipe):
            date, given = vars(pipe)[_UNSURE]
            _check(pipe, date, {*given, *kwargs}, kwargs.get("do_sample"))
        return original(pipe, *args, **kwargs)

    return __call__


def _check(pipe: Any, date: Date, given: set[str], samples: bool | None) -> None:
    if (own := getattr(pipe, "_default_generation_config", None)) is not None:
        given = {*given, *pipe.model.generation_config.to_diff_dict(), *(() if samples else ("temperature",))}
        if own.to_diff_dict().keys() - given - ({"max_new_tokens"} if "max_length" in given else set()):
            date.default(_HAS_OWN, "a pipeline's own generation settings")
    if _writes_on(pipe) and "add_special_tokens" not in given and pipe.tokenizer.num_special_tokens_to_add():
        date.default(_ADDS_TOKENS, "whether a pipeline adds special tokens to a prompt")
