"""How the host's `generate` calls a model."""

import copy
from enum import IntEnum, auto
from typing import Any

from kvcompat import history
from kvcompat.history.releases import Release
from kvcompat.host.version import RELEASE, has


class GenerateConvention(IntEnum):
    """What `prepare_inputs_for_generation` is given, and so how it knows which tokens are new."""

    PAST_LENGTH = auto()  # None on the first step, and then whatever the model returned
    CACHE_POSITION = auto()  # a Cache from the start, and the slots of the new tokens
    NEXT_LENGTH = auto()  # their number
    CACHE_KEYWORD = auto()  # the same, with `cache` for `past_key_values`


_FIRST = {
    GenerateConvention.CACHE_KEYWORD: history.PLAIN_KEYWORD,
    GenerateConvention.NEXT_LENGTH: history.NEXT_SEQUENCE_LENGTH,
    GenerateConvention.CACHE_POSITION: history.STARTS_WITH_A_CACHE,
}


def convention_for(release: Release) -> GenerateConvention:
    return next(
        (convention for convention, first in _FIRST.items() if release >= first), GenerateConvention.PAST_LENGTH
    )


def end_of(convention: GenerateConvention) -> Release:
    """The first release after it."""
    return _FIRST[GenerateConvention(convention + 1)]


PREPARE, UPDATE, REORDER = "prepare_inputs_for_generation", "_update_model_kwargs_for_generation", "_reorder_cache"
CONVENTION = convention_for(RELEASE)
CACHE_KEYWORD = history.cache_keyword(RELEASE)


#: The decoding loops that `generate` calls, and the public ones that it called for greedy and for sampled steps.
LOOPS: dict[str, tuple[str, ...]] = {}
if has(history.MERGED_LOOPS):
    LOOPS = {"_sample": ("greedy_search", "sample")}
elif has(history.PRIVATE_LOOPS):
    LOOPS = {f"_{name}": (name,) for name in ("greedy_search", "sample", "beam_search", "beam_sample")}

_RECURRENT = ("mamba", "mamba2", "falcon_mamba", "rwkv", "xlstm", "recurrent_gemma", "reformer", "xlnet")


def has_no_key_value_cache(model: Any) -> bool:
    return model.config.model_type in _RECURRENT


def has_recurrent_state(model: Any) -> bool:
    """Also true of models that mix such layers with attention."""
    kinds = getattr(model.config, "layer_types", None) or ()
    is_mixed = getattr(model, "_is_stateful", False) or not {"conv", "linear_attention", "mamba"}.isdisjoint(kinds)
    return is_mixed or has_no_key_value_cache(model)


def setting(model: Any, config: Any, name: str) -> Any:
    """A generation setting that the call does not name. From 4.50, the model's own fill the gaps of a given config."""
    value = getattr(config or model.generation_config, name, None)
    is_gap = value is None and has(history.MODEL_FILLS_GIVEN_CONFIG)
    return getattr(model.generation_config, name, None) if is_gap else value


def completed(model: Any, config: Any) -> Any:
    """A copy of a generation config, with what `generate` adds before it builds processors from one."""
    config = copy.copy(config)
    for name, default in getattr(config, "_get_default_generation_params", dict)().items():
        if getattr(config, name, None) is None:
            setattr(config, name, default)
    if hasattr(model, "_prepare_special_tokens") and not hasattr(config, "_eos_token_tensor"):
        model._prepare_special_tokens(config, True, device=model.device)
    return config
