"""The installed release, and the changes that cannot be seen in a signature."""

import warnings
from functools import cache
from typing import NamedTuple

import torch
import transformers

from kvcompat.errors import CompatError, CompatWarning
from kvcompat.release import NEWEST, OLDEST, Release, parse, spell

VERSION: str = transformers.__version__
RELEASE = parse(VERSION)

LOADS_SAVED_DTYPE_FROM: Release = (5, 0)
BUILDS_SAVED_DTYPE_FROM: Release = (4, 49)  # from_config
DTYPE_KEYWORD = "dtype" if RELEASE >= (4, 56) else "torch_dtype"
LOADS_ON_META_DEVICE = RELEASE >= (5, 0)
HAS_CHECKPOINT_FUNCTION = RELEASE >= (4, 35)
HAS_ROPE_PARAMETERS = RELEASE >= (5, 0)
GENERATE_CACHE_KEYWORD = "cache" if RELEASE >= (5, 24) else "past_key_values"
MASK_SIZES_TAKE_LENGTH = RELEASE >= (5, 4)
PASSES_CACHE_KWARGS = RELEASE < (5, 4)

# Members of a cache that kept their names and changed their meaning.
SIGNED_MAX_SHAPE_FROM: Release = (4, 54)  # -1 for no limit
PREFILLED_LAYERS_FROM: Release = (4, 56)  # an empty cache has a length
TRIPLES_FROM: Release = (5, 0)
SIGNED_MAX_LENGTH_FROM: Release = (5, 13)
ZERO_CROPS_NOTHING_FROM: Release = (5, 14)


class Milestones(NamedTuple):
    """The first release in which a model family behaves as each field says."""

    takes_cache: Release  # attention gets a Cache, not its own pair
    returns_cache: Release  # the model returns a Cache when it was given none
    two_results: Release  # the layer expects two results from attention


_LLAMA = Milestones(takes_cache=(4, 36), returns_cache=(4, 48), two_results=(4, 48))
MILESTONES = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "qwen2": _LLAMA,
    "phi3": _LLAMA,
    "opt": Milestones(takes_cache=(4, 49), returns_cache=(4, 54), two_results=(4, 54)),
    # These three have always taken a second result alone.
    "gpt_neox": Milestones(takes_cache=(4, 45), returns_cache=(4, 49), two_results=OLDEST),
    "gpt2": Milestones(takes_cache=(4, 52), returns_cache=(4, 56), two_results=OLDEST),
    "falcon": Milestones(takes_cache=(4, 45), returns_cache=(4, 54), two_results=OLDEST),
}

FLOAT_LOGITS_UNTIL: Release = (4, 45)


def attention_cache_keyword(family: str) -> str:
    """The name under which a layer hands the cache to its attention, whose own signature may have been replaced."""
    if family in ("gpt_neox", "falcon") or (family == "gpt2" and RELEASE < (4, 52)):
        return "layer_past"
    return "past_key_value" if RELEASE < (4, 56) else "past_key_values" if RELEASE < (5, 24) else "cache"


def drops_head_mask(family: str) -> bool:
    """5.0 removed `head_mask`. The other families' heads still pass it on among their keywords."""
    return family == "falcon" and RELEASE >= (5, 0)


@cache
def check_supported() -> None:
    """Refuse what is too old, and warn, once, of what is too new."""
    if RELEASE < OLDEST:
        raise CompatError(f"kvcompat needs transformers {spell(OLDEST)} or later, but {VERSION} is installed.")
    if not hasattr(torch.nn.Module, "_wrapped_call_impl"):
        raise CompatError(f"The bridge needs torch 2.1 or later, but {torch.__version__} is installed.")
    if RELEASE > NEWEST:
        warnings.warn(
            f"transformers {VERSION} is newer than {spell(NEWEST)}, the newest release that kvcompat was tested on. "
            "kvcompat probes it and goes on; upgrade kvcompat if it reports something that it cannot translate.",
            CompatWarning,
            stacklevel=2,
        )
