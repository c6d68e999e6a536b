"""Which model and config classes are the user's, and which of those were written before 5.0."""

import linecache
import re
import sys
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

from transformers import PreTrainedModel

from kvcompat import history
from kvcompat.legacy.caller import is_library
from kvcompat.legacy.journal import journal
from kvcompat.process import process
from kvcompat.release import OLDEST

#: A file that says one of these knows 5.x.
KNOWS_FIVE = (
    r"\brope_parameters\b|\ball_tied_weights_keys\b|import initialization|transformers\.initialization"
    r"|import .*\bPreTrainedConfig\b|PreTrainedConfig\):"
)


def users_classes(cls: type) -> list[type]:
    """The classes in this one's ancestry that are not from the libraries."""
    homes = ("builtins", "abc", "typing", "kvcompat")
    return [base for base in cls.__mro__ if not (is_library(base.__module__) or base.__module__.split(".")[0] in homes)]


def is_own(cls: type) -> bool:
    return not is_library(cls.__module__)


def is_old(cls: type) -> bool:
    """Whether this is a class of the user's, some of which was written without 5.x in mind."""
    if not is_own(cls) or (process.written_for or OLDEST) >= history.VERSION_FIVE:
        return False
    return not all(_knows_five(base.__module__) for base in users_classes(cls))


def defines(cls: type, name: str) -> bool:
    """Whether it is the user's code that gives the class this member."""
    return next((is_own(base) for base in cls.__mro__ if name in vars(base)), False)


def parts_of(model: Any) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, PreTrainedModel)]


def descendants(cls: Any) -> Iterator[type]:
    for subclass in cls.__subclasses__():
        yield subclass
        yield from descendants(subclass)


def for_each_subclass(base: Any, visit: Callable[[Any], None]) -> None:
    """Those that there are, and each new one until `uninstall`."""
    own = vars(base).get("__init_subclass__")

    def __init_subclass__(cls: Any, **kwargs: Any) -> None:
        (own.__get__(None, cls) if own else super(base, cls).__init_subclass__)(**kwargs)
        visit(cls)

    journal.set(base, "__init_subclass__", classmethod(__init_subclass__))
    for cls in dict.fromkeys(descendants(base)):
        visit(cls)


@lru_cache(maxsize=256)
def _knows_five(module: str) -> bool:
    source = "".join(linecache.getlines(getattr(sys.modules.get(module), "__file__", None) or ""))
    return re.search(KNOWS_FIVE, source) is not None
