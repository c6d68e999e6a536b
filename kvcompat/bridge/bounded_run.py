"""Run a model with a cache that keeps to a budget."""

from typing import Any

from kvcompat.bridge.call import HostForward
from kvcompat.bridge.survey import Survey


def is_for(decoder: Any, cache: Any) -> bool:
    return False


def run(host: HostForward, decoder: Any, arguments: dict[str, Any], found: Survey) -> Any:
    raise NotImplementedError
