"""How the installed release's `generate` calls a model."""

import copy
from enum import IntEnum, auto
from typing import Any

from kvcompat.host.version import NO_CACHE_POSITION_FROM, PLAIN_NAME_FROM, RELEASE
from kvcompat.release import Release


class Era(IntEnum):
    """What `prepare_inputs_for_generation` is given, and so how it knows which tokens are new."""

    PAST_LENGTH = auto()  # None on the first step, and then whatever the model returned
    CACHE_POSITION = auto()  # a Cache from the start, and the slots of the new tokens
    NEXT_LENGTH = auto()  # their number
    CACHE_KEYWORD = auto()  # the same, with `cache` for `past_key_values`


_FIRST = {Era.CACHE_KEYWORD: PLAIN_NAME_FROM, Era.NEXT_LENGTH: (5, 3), Era.CACHE_POSITION: (4, 42)}


def era_of(release: Release) -> Era:
    return next((era for era, first in _FIRST.items() if release >= first), Era.PAST_LENGTH)


def end_of(era: Era) -> Release:
    """The first release after it."""
    return _FIRST[Era(era + 1)]


ERA = era_of(RELEASE)
CACHE_KEYWORD = "cache" if RELEASE >= PLAIN_NAME_FROM else "past_key_values"

PASSES_CACHE_POSITION = (4, 38) <= RELEASE < NO_CACHE_POSITION_FROM
#: Whether a model works on a copy of the DynamicCache that it is given, and returns tuples.
COPIES_GIVEN_CACHE = (4, 38) <= RELEASE < (4, 41)
MAKES_A_CACHE_BY_DEFAULT = RELEASE != (5, 0)  # of the releases whose hooks expect one
PREPARES_WITHOUT_MASK = RELEASE != (4, 38)
TRIMS_MASK_UNTIL: Release = (4, 42)
PASSES_NUM_LOGITS = (4, 45) <= RELEASE < (4, 49)
GIVES_EVERY_MODEL_A_CACHE = RELEASE >= (4, 54)
REFUSES_TUPLES = RELEASE >= (5, 0)
INHERITS_GENERATE = RELEASE < (4, 50)
#: Whether an assistant's drafts are taken back from a Cache that `generate` itself made.
ASSISTS_WITH_A_CACHE = RELEASE >= (4, 47)
HAS_STOP_STRINGS = RELEASE >= (4, 41)
WARPER_TAKES_DEVICE = RELEASE >= (4, 42)

#: The decoding loops that `generate` calls, and the public ones that it called for greedy and for sampled steps.
LOOPS: dict[str, tuple[str, ...]] = {}
if RELEASE >= (4, 41):
    LOOPS = {"_sample": ("greedy_search", "sample"), "_beam_search": ("beam_search", "beam_sample")}
elif RELEASE >= (4, 39):
    LOOPS = {f"_{name}": (name,) for name in ("greedy_search", "sample", "beam_search", "beam_sample")}

_RECURRENT = ("mamba", "mamba2", "falcon_mamba", "rwkv", "xlstm", "recurrent_gemma", "reformer", "xlnet")


def has_no_key_value_cache(model: Any) -> bool:
    return model.config.model_type in _RECURRENT


def has_recurrent_state(model: Any) -> bool:
    """Also true of models that mix such layers with attention."""
    kinds = getattr(model.config, "layer_types", None) or ()
    is_mixed = getattr(model, "_is_stateful", False) or not {"conv", "linear_attention", "mamba"}.isdisjoint(kinds)
    return is_mixed or has_no_key_value_cache(model)


def dropped_leading_bos(written_for: Release | None) -> bool:
    """What was generated from embeddings alone once began with a BOS, which scripts cut off."""
    return (written_for or RELEASE) < (4, 38) <= RELEASE


def setting(model: Any, config: Any, name: str) -> Any:
    """A generation setting that the call does not name. From 4.50, the model's own fill the gaps of a given config."""
    value = getattr(config or model.generation_config, name, None)
    return getattr(model.generation_config, name, None) if value is None and RELEASE >= (4, 50) else value


def completed(model: Any, config: Any) -> Any:
    """A copy of a generation config, with what `generate` adds before it builds processors from one."""
    config = copy.copy(config)
    for name, default in getattr(config, "_get_default_generation_params", dict)().items():
        if getattr(config, name, None) is None:
            setattr(config, name, default)
    if hasattr(model, "_prepare_special_tokens") and not hasattr(config, "_eos_token_tensor"):
        model._prepare_special_tokens(config, True, device=model.device)
    return config
