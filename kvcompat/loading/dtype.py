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


def build(make: Callable[..., Any], kwargs: dict[str, Any], changed_in: Release | None) -> Any:
    """`changed_in` is the release since which `make` keeps the saved dtype, or None if the host's does not."""
    is_named = any(kwargs.get(name) is not None for name in ("dtype", "torch_dtype", "quantization_config"))
    date, change = CURRENT if is_named or _is_building.get() or not changed_in else caller_date(), changed_in or NEVER
    if date.is_before(change):
        kwargs[DTYPE_KEYWORD] = torch.get_default_dtype()
    with assigned(_is_building, True):
        built = make(**kwargs)
    if date.straddles(change) and (built[0] if isinstance(built, tuple) else built).dtype != torch.get_default_dtype():
        raise date.doubt(change, "the dtype of a model that is built with none named")
    return built
