"""The results of a model's call, and the options that ask for them."""

from typing import Any

from kvcompat.host.cache import find_keyword, without_cache


def rebuilt(outputs: Any, **changes: Any) -> Any:
    """Built anew rather than assigned to, since the order of its tuple follows that of assignment."""
    kept = without_cache(outputs) if find_keyword(changes) else outputs
    return type(outputs)(**{**kept, **changes})


def option(model: Any, arguments: dict[str, Any], name: str, default: bool) -> bool:
    given = arguments.get(name)
    return bool(getattr(model.config, name, default) if given is None else given)


def as_asked(model: Any, arguments: dict[str, Any], outputs: Any) -> Any:
    """kvcompat always asks the host for a dictionary."""
    return outputs if option(model, arguments, "return_dict", True) else outputs.to_tuple()
