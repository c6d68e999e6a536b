"""The installed release, and the changes that cannot be seen in a signature."""

import warnings
from functools import cache
from typing import Any, NamedTuple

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
MASK_SIZES_TAKE_LENGTH = RELEASE >= (5, 4)
ASKS_MAX_CACHE_SHAPE = RELEASE >= (4, 46)  # a subclass's get_max_length is no longer asked
RENAMES_STATIC_SIZES = RELEASE >= (4, 45)
PASSES_CACHE_KWARGS = RELEASE < (5, 4)

# Members of a cache that kept their names and changed their meaning.
SIGNED_MAX_SHAPE_FROM: Release = (4, 54)  # -1 for no limit
PREFILLED_LAYERS_FROM: Release = (4, 56)  # an empty cache has a length
TRIPLES_FROM: Release = (5, 0)
SIGNED_MAX_LENGTH_FROM: Release = (5, 13)
ZERO_CROPS_NOTHING_FROM: Release = (5, 14)


NEVER: Release = (99, 0)


class Milestones(NamedTuple):
    """The first release in which a model family behaves as each field says. The defaults are Llama's."""

    takes_cache: Release = (4, 36)  # attention gets a Cache, not its own pair
    cache_position: Release = (4, 38)  # and the slots of the new tokens
    rotates_rows: Release = (4, 38)  # its rotary module takes positions, not a length
    angles: Release = (4, 43)  # it gets position_embeddings
    no_present: Release = (4, 48)  # it no longer returns the cache, nor does the layer
    two_results: Release = (4, 48)  # the layer expects two results from it
    returns_cache: Release = (4, 48)  # the model returns a Cache when it was given none
    bare_layer: Release = (4, 54)  # the layer returns a tensor, and takes no output_attentions
    no_return_dict: Release = (4, 51)  # the model's forward no longer names it


def _late(cache: Release, rotary: Release, no_present: Release, **others: Release) -> Milestones:
    """For the families that made the first changes all at once."""
    changes = dict.fromkeys(("no_present", "two_results", "returns_cache"), no_present) | others
    return Milestones(cache, cache, rotary, rotary, **changes)


MILESTONES = {
    "llama": Milestones(),
    "mistral": Milestones(cache_position=(4, 42), rotates_rows=(4, 42), angles=(4, 48)),
    "qwen2": Milestones(cache_position=(4, 42), rotates_rows=(4, 45), angles=(4, 45)),
    "phi3": Milestones(cache_position=(4, 42), rotates_rows=(4, 41), angles=(4, 48)),
    "opt": _late((4, 49), NEVER, (4, 54), bare_layer=(5, 4), no_return_dict=(5, 4)),
    # These three have always taken a second result alone.
    "gpt_neox": _late((4, 45), (4, 45), (4, 49), two_results=OLDEST, bare_layer=(5, 2)),
    "gpt2": _late(
        (4, 52), NEVER, (4, 52), two_results=OLDEST, returns_cache=(4, 56), bare_layer=(5, 3), no_return_dict=(5, 3)
    ),
    "falcon": _late((4, 45), (4, 45), (4, 54), two_results=OLDEST, bare_layer=NEVER, no_return_dict=NEVER),
}

# Changes to the calling convention that all families made together.
SQUARE_MASK: Release = (4, 38)  # in this release alone
FLASH_FUNCTION_FROM: Release = (4, 43)  # `_flash_attention_forward` is no longer a method
PASSES_KEYWORDS_FROM: Release = (4, 47)  # from the model's call down to attention
PLURAL_FROM: Release = (4, 56)  # past_key_values
NO_HEAD_MASK_FROM: Release = (5, 0)
EXACT_MASK_FROM: Release = (5, 2)  # eager attention no longer cuts it to the keys
NO_CACHE_POSITION_FROM: Release = (5, 4)
PLAIN_NAME_FROM: Release = (5, 24)  # cache

FLOAT_LOGITS_UNTIL: Release = (4, 45)


def attention_cache_keyword(family: str, release: Release = RELEASE) -> str:
    """The name under which a layer gets the cache, and hands it to its attention."""
    if family in ("gpt_neox", "falcon") or (family == "gpt2" and release < MILESTONES[family].takes_cache):
        return "layer_past"
    return "past_key_value" if release < PLURAL_FROM else "past_key_values" if release < PLAIN_NAME_FROM else "cache"


def before(release: Release) -> Release:
    return (4, 57) if release == (5, 0) else NEVER if release == NEVER else (release[0], release[1] - 1)


def checkpoints_itself(forward: Any) -> bool:
    """Whether this is the wrapper in which later layers checkpoint. It does so only as their outermost forward."""
    return "is_outermost" in getattr(getattr(forward, "__code__", None), "co_varnames", ())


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
