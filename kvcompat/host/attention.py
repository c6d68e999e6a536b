"""The host's registries of attention functions and of masks, and the call that attends in a model's place."""

import inspect
import threading
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from transformers import modeling_utils

_REGISTRY, _MASKING = "ALL_ATTENTION_FUNCTIONS", "transformers.masking_utils"


def _entries(registry: Any) -> dict[str, Any] | None:
    return getattr(registry, "_global_mapping", registry)


#: By the name of a backend. Each is None on a host that lacks it.
ATTENTION_FUNCTIONS = _entries(getattr(modeling_utils, _REGISTRY, None))
MASK_FUNCTIONS = _entries(import_module(_MASKING).ALL_MASK_ATTENTION_FUNCTIONS if find_spec(_MASKING) else None)


class _Takeover(threading.local):
    """Not a context variable, which `torch.compile` cannot follow."""

    def __init__(self) -> None:
        self.call: Any = None


takeover = _Takeover()


def under(call: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """With `call` as the takeover. A model that is called from inside another's, as by a hook, runs under None."""
    outer, takeover.call = takeover.call, call
    try:
        return function(*args, **kwargs)
    finally:
        takeover.call = outer


def uses_registry(forward: Callable[..., Any]) -> bool:
    return _REGISTRY in inspect.unwrap(forward).__code__.co_names


def eager_function(attention: Any) -> Callable[..., Any]:
    """What a module attends with when no backend is chosen, or else what it gets from the registry by default."""
    assert ATTENTION_FUNCTIONS is not None
    scope = getattr(inspect.unwrap(type(attention).forward), "__globals__", {})
    return scope.get("eager_attention_forward") or ATTENTION_FUNCTIONS["sdpa"]
