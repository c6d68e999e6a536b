"""For old code, a model whose dtype is not named is built in float32, not in its checkpoint's dtype."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch

from kvcompat.dating.callers import caller_date
from kvcompat.dating.dates import CURRENT
from kvcompat.history.releases import NEVER, Release
from kvcompat.host.loading import DTYPE_KEYWORD
from kvcompat.patching import assigned

# An Auto class may move the caller's dtype into the config, and composite models build their parts through one. So
# only the outermost call can tell that no dtype was named.
_is_building = ContextVar("is_building", default=False)


def build(make: Callable[..., Any], kwargs: dict[str, Any], changed_in: Release) -> Any:
    """`changed_in` is the release since which `make` keeps the saved dtype, or NEVER if the host's does not."""
    if kwargs.get(DTYPE_KEYWORD) is None and "torch_dtype" in kwargs:  # which the host has deprecated
        kwargs[DTYPE_KEYWORD] = kwargs.pop("torch_dtype")
    is_named = any(kwargs.get(name) is not None for name in ("dtype", "torch_dtype", "quantization_config"))
    date = CURRENT if is_named or _is_building.get() or changed_in == NEVER else caller_date()
    if date.is_before(changed_in):
        kwargs[DTYPE_KEYWORD] = torch.get_default_dtype()
    with assigned(_is_building, True):
        built = make(**kwargs)
    if (
        date.straddles(changed_in)
        and (built[0] if isinstance(built, tuple) else built).dtype != torch.get_default_dtype()
    ):
        raise date.doubt(changed_in, "the dtype of a model that is built with none named")
    return built
