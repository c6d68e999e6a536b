"""Setting a context variable for the length of a block."""

from contextvars import ContextVar
from typing import Generic, TypeVar

Value = TypeVar("Value")


class assigned(Generic[Value]):
    """A class, since it is entered for every layer, and `contextmanager` takes several times as long."""

    def __init__(self, variable: ContextVar[Value], value: Value) -> None:
        self._variable, self._value = variable, value

    def __enter__(self) -> None:
        self._token = self._variable.set(self._value)

    def __exit__(self, *exception: object) -> None:
        self._variable.reset(self._token)
