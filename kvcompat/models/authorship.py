"""Which of the user's model and config classes were written before 5.0."""

import sys
from typing import Any

from transformers import PreTrainedModel

from kvcompat import history
from kvcompat.introspection.origin import file_has, is_own, own_classes
from kvcompat.process import process
from kvcompat.release import OLDEST

# A file that says one of these knows 5.x.
_KNOWS_FIVE = (
    r"\brope_parameters\b|\ball_tied_weights_keys\b|import initialization|transformers\.initialization"
    r"|import .*\bPreTrainedConfig\b|PreTrainedConfig\):"
)


def is_old(cls: type) -> bool:
    """Whether this is a class of the user's, some of which was written without 5.x in mind."""
    if not is_own(cls) or (process.written_for or OLDEST) >= history.VERSION_FIVE:
        return False
    files = (getattr(sys.modules.get(base.__module__), "__file__", None) or "" for base in own_classes(cls))
    return not all(file_has(filename, _KNOWS_FIVE) for filename in files)


def parts_of(model: Any) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, PreTrainedModel)]
