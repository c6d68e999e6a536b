"""What the language-model head, around the decoder, did differently."""

from collections.abc import Callable
from typing import Any

import torch

from kvcompat.bridge import context, state
from kvcompat.bridge.calls import positional
from kvcompat.bridge.detect import patches
from kvcompat.bridge.families import Family
from kvcompat.dating.functions import parameter_names
from kvcompat.history.releases import Release
from kvcompat.host.cache import find_keyword, given_cache, without_cache
from kvcompat.host.compiler import constant_for_module, is_compiling
from kvcompat.patching import assigned


def wrap(family: Family, original: Callable[..., Any]) -> Callable[..., Any]:
    parameters = parameter_names(original)
    keyword, floats = find_keyword(parameters), family.past.lifetime(lambda facts: "float_logits" in facts)

    def run(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        decoder = family.decoder_of(self)
        args, kwargs = positional.updated(family, "head", parameters, self, decoder, args, kwargs)
        if "num_logits_to_keep" in kwargs and "logits_to_keep" in parameters:
            kwargs["logits_to_keep"] = kwargs.pop("num_logits_to_keep") or 0
        if (
            keyword
            and keyword not in kwargs
            and (cache := given_cache(kwargs)) is not None
            and state.is_bridged_for_caller(decoder)
        ):
            kwargs = {**without_cache(kwargs), keyword: cache}  # the host only tolerates the old name for a while
        if kwargs.get("labels") is not None and not is_compiling():
            patches.refuse_lost_in_loss(family, self, decoder)
        if "head_mask" not in parameters and kwargs.get("head_mask") is not None and not is_compiling():
            with assigned(context.head_mask, kwargs["head_mask"]):
                outputs = original(self, *args, **kwargs)
        else:
            outputs = original(self, *args, **kwargs)
        is_float = isinstance(outputs, dict) and getattr(outputs.get("logits"), "dtype", None) is torch.float32
        is_cast = floats is not None and not is_float and _expects_float(decoder, floats.last)
        return _with_float_logits(outputs) if is_cast else outputs

    @constant_for_module
    def is_old(head: Any) -> bool:
        decoder = family.decoder_of(head)
        return state.date_for(decoder).is_old or (floats is not None and _expects_float(decoder, floats.last))

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_compiling():
            return state.by_keyword(run, self, *args, **kwargs)
        # Earlier tracers cannot follow `run`, so a call that needs nothing of it stays clear.
        is_foreign = keyword not in kwargs and "past_key_values" not in kwargs and given_cache(kwargs) is not None
        return (run if is_foreign or "num_logits_to_keep" in kwargs or is_old(self) else original)(
            self, *args, **kwargs
        )

    return forward


@constant_for_module
def _expects_float(decoder: Any, last: Release) -> bool:
    caller, record = state.date_for(decoder), state.bridged(decoder)
    return caller.last <= last or (caller.first <= last and record is not None and record.is_legacy)


def _with_float_logits(outputs: Any) -> Any:
    """Llama and its kin returned float32 whatever the model's dtype, and sampling loops rely on that."""
    if isinstance(outputs, tuple):
        return tuple(item.float() if isinstance(item, torch.Tensor) else item for item in outputs)
    outputs.logits = outputs.logits.float()
    return outputs
