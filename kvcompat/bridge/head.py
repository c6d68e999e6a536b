"""What the language-model head, around the decoder, did differently."""

from collections.abc import Callable
from typing import Any

import torch

from kvcompat import history
from kvcompat.bridge import state
from kvcompat.bridge.calls import positional
from kvcompat.bridge.families import Family
from kvcompat.dating.functions import parameter_names
from kvcompat.errors import CompatError
from kvcompat.host.cache import find_keyword, given_cache, without_cache
from kvcompat.host.compiler import constant_when_compiled, is_compiling
from kvcompat.host.version import VERSION


def wrap(family: Family, original: Callable[..., Any]) -> Callable[..., Any]:
    parameters = parameter_names(original)
    keyword = find_keyword(parameters)

    def run(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        decoder = family.decoder_of(self)
        if family.drops_head_mask and kwargs.get("head_mask") is not None and state.is_bridged_for_caller(decoder):
            raise CompatError(
                f"{type(self).__name__} of transformers {VERSION} drops head_mask. Pass it to the inner model."
            )
        args, kwargs = positional.updated(family, family.head_order, parameters, self, decoder, args, kwargs)
        if "num_logits_to_keep" in kwargs and "logits_to_keep" in parameters:
            kwargs["logits_to_keep"] = kwargs.pop("num_logits_to_keep") or 0
        if (
            keyword
            and keyword not in kwargs
            and (cache := given_cache(kwargs)) is not None
            and state.is_bridged_for_caller(decoder)
        ):
            kwargs = {**without_cache(kwargs), keyword: cache}  # the host only tolerates the old name for a while
        outputs = original(self, *args, **kwargs)
        is_float = isinstance(outputs, dict) and getattr(outputs.get("logits"), "dtype", None) is torch.float32
        is_cast = family.float_logits and not is_float and _expects_float(decoder)
        return _with_float_logits(outputs) if is_cast else outputs

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return run(self, *args, **kwargs) if is_compiling() else state.by_keyword(run, self, *args, **kwargs)

    return forward


@constant_when_compiled
def _expects_float(decoder: Any) -> bool:
    caller, record = state.date_for(decoder), state.bridged(decoder)
    is_open = caller.may_be_before(history.UNCAST_LOGITS) and record is not None and record.is_legacy
    return caller.is_before(history.UNCAST_LOGITS) or is_open


def _with_float_logits(outputs: Any) -> Any:
    """Llama and its kin returned float32 whatever the model's dtype, and sampling loops rely on that."""
    if isinstance(outputs, tuple):
        return tuple(item.float() if isinstance(item, torch.Tensor) else item for item in outputs)
    outputs.logits = outputs.logits.float()
    return outputs
