"""Which of the user's model and config classes were written before 5.0."""

from typing import Any

from torch import nn
from transformers import PreTrainedModel

from kvcompat import history
from kvcompat.dating.origin import is_users_class, users_classes
from kvcompat.dating.register import date_of_class
from kvcompat.errors import CompatError


def is_old(cls: type) -> bool:
    """Whether this is a class of the user's, some of which cannot run on the host and may be from before 5.0."""
    dates = map(date_of_class, users_classes(cls))
    return is_users_class(cls) and any(date.is_old and date.may_be_before(history.VERSION_FIVE) for date in dates)


def may_be_old(cls: type) -> bool:
    """True of undated classes too. It is for what the host would refuse."""
    return is_users_class(cls) and any(
        date_of_class(base).may_be_before(history.VERSION_FIVE) for base in users_classes(cls)
    )


def parts_of(model: Any) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, PreTrainedModel)]


def models_in(model: Any) -> list[Any]:
    """The transformers models that this one is made of, itself included."""
    if not isinstance(model, nn.Module):
        raise CompatError(
            f"kvcompat works on a model, not on a {type(model).__name__}. For a pipeline, pass its .model."
        )
    found = parts_of(model)
    if not found:
        raise CompatError(f"{type(model).__name__} is not a transformers model, and holds none.")
    return found
