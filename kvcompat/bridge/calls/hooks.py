"""The keywords that the user's hooks on a whole model see."""

from typing import Any

from kvcompat.bridge import state
from kvcompat.bridge.detect.ranges import keys_read
from kvcompat.dating.origin import users_function
from kvcompat.dating.register import date_of_function


def as_expected(model: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """With the cache under its old name, if a hook looks for it under that one alone."""
    hooks = (
        *(model._forward_pre_hooks[key] for key in model._forward_pre_hooks_with_kwargs),
        *(model._forward_hooks[key] for key in model._forward_hooks_with_kwargs),
    )
    for hook in hooks if "cache" in kwargs else ():
        if function := users_function(hook):
            keys = keys_read(hook, function, date_of_function(function, state.written_for(model)))
            if "past_key_values" in keys and "cache" not in keys:
                return {"past_key_values" if name == "cache" else name: value for name, value in kwargs.items()}
    return kwargs
