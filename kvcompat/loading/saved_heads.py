"""A tied head that a checkpoint holds apart from the embedding, on the hosts that let the embedding replace it."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from transformers import modeling_utils

from kvcompat.dating.callers import caller_date
from kvcompat.dating.dates import CURRENT
from kvcompat.history.defaults import default
from kvcompat.host.version import RELEASE
from kvcompat.loading import tying
from kvcompat.patching import assigned, journal

_HEAD_WINS = "weights.loads_into_tie"
_IS_NEEDED = default("weights.ties_unequal", RELEASE) and not default(_HEAD_WINS, RELEASE)
#: The checkpoint files that the load under way has read.
_files: ContextVar[set[Any] | None] = ContextVar("files", default=None)


def install() -> None:
    if _IS_NEEDED:
        journal.wrap(modeling_utils, "load_state_dict", _noting_file)


def _noting_file(original: Any) -> Any:
    def load_state_dict(checkpoint_file: Any, *args: Any, **kwargs: Any) -> Any:
        if (files := _files.get()) is not None:
            files.add(checkpoint_file)
        return original(checkpoint_file, *args, **kwargs)

    return load_state_dict


def load(make: Callable[..., Any], **kwargs: Any) -> Any:
    date, files = caller_date() if _IS_NEEDED else CURRENT, set[Any]()
    if not (date.is_old and default(_HEAD_WINS, date.first)) or tying.is_placed(kwargs):
        return make(**kwargs)
    with assigned(_files, files):
        loaded = make(**kwargs)
    model = loaded[0] if isinstance(loaded, tuple) else loaded
    shared = tying.shared_parameters(model)
    for state in map(modeling_utils.load_state_dict, files if shared else ()):
        for name in shared.keys() & state.keys():
            weight = model.get_parameter(name).data
            if not torch.equal(saved := state[name].to(weight), weight) and date.default(_HEAD_WINS, tying.SUBJECT):
                weight.copy_(saved)
    return loaded
