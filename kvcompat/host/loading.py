"""How the installed release builds a model that it is about to load."""

from typing import Any

import torch

from kvcompat.host.version import RELEASE

BUILDS_WITHOUT_WEIGHTS = RELEASE >= (4, 51)
#: Any `lm_head` counts as the output embedding, and is tied to the input's by default.
TIES_ANY_HEAD_FROM = (4, 54)
TIES_ANY_HEAD = TIES_ANY_HEAD_FROM <= RELEASE < (5, 0)
#: A checkpoint is converted by its `model_type`, even for a class that is not transformers' own.
CONVERTS_OWN_CHECKPOINTS = (5, 0) <= RELEASE < (5, 15)
DOCSTRING_MODULE = f"transformers.utils.{'auto_docstring' if RELEASE >= (4, 54) else 'args_doc'}"
CHECKS_BACKEND_IN_CONSTRUCTOR = RELEASE >= (4, 54)


def withholds_weights(context: Any) -> bool:
    """Whether this entry of `get_init_context` sends tensors to the meta device, or switches tying off."""
    generator = getattr(context, "gen", None)
    return isinstance(context, torch.device) or getattr(generator, "__name__", None) in (
        "init_empty_weights",
        "no_tie_weights",
    )
