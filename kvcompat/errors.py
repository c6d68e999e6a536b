"""The bases of everything that kvcompat raises."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import ClassVar


class CompatError(RuntimeError):
    """kvcompat cannot give the result that the code gave on its own release. The message names the way out."""

    #: Set by `install`. It gives a further way out for the errors that a frame raises, if there is one.
    advise: ClassVar[Callable[[FrameType], str | None] | None] = None

    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        self._advice = CompatError.advise and CompatError.advise(sys._getframe(1))

    def __str__(self) -> str:
        return f"{super().__str__()}\n{self._advice}" if self._advice else super().__str__()


class CompatWarning(UserWarning):
    """The run goes on as it did on its own release, but something deserves a look."""
