"""What the bridge remembers about each model."""

from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

from kvcompat.process import process
from kvcompat.release import Release

_ATTRIBUTE = "_kvcompat"


#: Every module that carries something of ours, so that `uninstall` can take it off.
touched: WeakSet[Any] = WeakSet()


@dataclass
class Bridged:
    """Lives on a bridged model's decoder, and so is copied and pickled with it."""

    written_for: Release | None = None
    is_legacy: bool = False  # as of its last call
    has_warned: bool = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        from kvcompat.api import install

        vars(self).update(state)
        install()  # the model may have been unpickled in a new process


def bridged(decoder: Any) -> Bridged | None:
    return vars(decoder).get(_ATTRIBUTE)


def bridge(decoder: Any) -> Bridged:
    touched.add(decoder)
    return vars(decoder).setdefault(_ATTRIBUTE, Bridged())


def unbridge(decoder: Any) -> None:
    vars(decoder).pop(_ATTRIBUTE, None)


def is_bridged(decoder: Any) -> bool:
    return process.bridges_all or process.written_for is not None or _ATTRIBUTE in vars(decoder)


def written_for(decoder: Any) -> Release | None:
    record = bridged(decoder)
    return (record and record.written_for) or process.written_for
