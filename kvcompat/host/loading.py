"""How the host builds a model that it is about to load."""

from typing import Any

import torch

from kvcompat import history
from kvcompat.host.version import has

DTYPE_KEYWORD = "dtype" if has(history.DTYPE_KEYWORD) else "torch_dtype"
DOCSTRING_MODULE = f"transformers.utils.{'auto_docstring' if has(history.AUTO_DOCSTRING_MODULE) else 'args_doc'}"


def withholds_weights(context: Any) -> bool:
    """Whether this entry of `get_init_context` sends tensors to the meta device, or switches tying off."""
    generator = getattr(context, "gen", None)
    return isinstance(context, torch.device) or getattr(generator, "__name__", None) in (
        "init_empty_weights",
        "no_tie_weights",
    )
