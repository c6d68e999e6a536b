"""Names for `from transformers import ...`."""

from typing import Any

import transformers

from kvcompat.dating.callers import accessing_frame
from kvcompat.history.names import lifetime
from kvcompat.host.version import RELEASE
from kvcompat.legacy.calls import is_current_probe
from kvcompat.patching import journal


class _TopLevel:
    """transformers replaces its own module object while it loads, so a name set on one of them would get lost."""

    def __init__(self, name: str, value: Any) -> None:
        self.name, self.value, self.is_removed = name, value, lifetime("transformers", name).last < RELEASE

    def __get__(self, module: Any, owner: type | None = None) -> Any:
        if getattr(module, "__name__", None) == "transformers":
            if self.is_removed and is_current_probe(accessing_frame()):
                raise AttributeError(self.name)
            return self.value
        if module is None or self.name not in vars(module):
            raise AttributeError(self.name)
        return vars(module)[self.name]

    def __set__(self, module: Any, value: Any) -> None:
        if module.__name__ == "transformers":
            self.value = value
        else:
            vars(module)[self.name] = value


def export(name: str, value: Any) -> None:
    journal.set(type(transformers), name, _TopLevel(name, value))
