"""The results of a model's call."""

from typing import Any

from kvcompat.host.cache import find_keyword, without_cache


def rebuilt(outputs: Any, **changes: Any) -> Any:
    """Built anew rather than assigned to, since the order of its tuple follows that of assignment."""
    kept = without_cache(outputs) if find_keyword(changes) else outputs
    return type(outputs)(**{**kept, **changes})
