"""Names for `from transformers import ...`."""

from typing import Any

import transformers

from kvcompat.journal import journal


class _TopLevel:
    """transformers replaces its own module object while it loads, so a name set on one of them would get lost."""

    def __init__(self, name: str, value: Any) -> None:
        self.name, self.value = name, value

    def __get__(self, module: Any, owner: type | None = None) -> Any:
        if getattr(module, "__name__", None) == "transformers":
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
