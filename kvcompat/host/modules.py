"""What a module holds, read without the attributes that kvcompat restores."""

from typing import Any

KEPT = "_kvcompat_kept"


def kept(module: Any) -> dict[str, Any]:
    """A module's private store. What it holds is in neither `state_dict()` nor `modules()`."""
    return vars(module).setdefault(KEPT, {})


def member_of(module: Any, name: str) -> Any:
    """What the module itself holds under this name, or None."""
    for store in (vars(module), module._modules, module._buffers, module._parameters):
        if name in store:
            return store[name]
    return None


def backend_of(config: Any) -> str:
    return getattr(config, "_attn_implementation", None) or "eager"
