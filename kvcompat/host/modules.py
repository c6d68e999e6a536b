"""What a module holds, read without the attributes that kvcompat restores."""

import inspect
from types import FunctionType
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


def index_of(attention: Any) -> Any:
    """Its layer's place in a Cache, or None."""
    return vars(attention).get("layer_idx", vars(attention).get("layer_id"))


def backend_of(config: Any) -> str:
    return getattr(config, "_attn_implementation", None) or "eager"


def config_of(module: Any) -> Any:
    """Its own, or else that of a part. None if it has neither."""
    found = (vars(part).get("config") or vars(part).get(KEPT, {}).get("config") for part in module.modules())
    return next(filter(None, found), None)


def twin(original: Any, **changes: Any) -> Any:
    """A module or a config that shares all else with the original, which other threads go on seeing as it is."""
    made = object.__new__(type(original))
    made.__dict__.update(vars(original), **changes)
    return made


def with_globals(function: Any, **changes: Any) -> Any:
    """A function of transformers' that finds other values under these names. It has none of its decorators."""
    function = inspect.unwrap(function)
    scope = function.__globals__ | changes
    made = FunctionType(function.__code__, scope, function.__name__, function.__defaults__, function.__closure__)
    made.__kwdefaults__ = function.__kwdefaults__
    return made
