"""For old code, a model whose dtype is not named is built in float32, not in its checkpoint's dtype."""

from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.models.auto import modeling_auto
from transformers.models.auto.auto_factory import _BaseAutoModelClass

from kvcompat import history
from kvcompat.context import assigned
from kvcompat.dating.callers import caller_date
from kvcompat.dating.dates import CURRENT
from kvcompat.history.releases import Release
from kvcompat.host.loading import DTYPE_KEYWORD
from kvcompat.host.version import has
from kvcompat.journal import journal

# An Auto class may move the caller's dtype into the config, and composite models build their parts through one. So
# only the outermost call can tell that no dtype was named.
_is_building = ContextVar("is_building", default=False)


def restore() -> None:
    if not has(history.BUILDS_SAVED_DTYPE):
        return
    journal.wrap(PreTrainedModel, "from_pretrained", partial(_in_default_dtype, history.LOADS_SAVED_DTYPE))
    for auto in vars(modeling_auto).values():  # each has its own copy of both methods
        if isinstance(auto, type) and issubclass(auto, _BaseAutoModelClass):
            journal.wrap(auto, "from_pretrained", partial(_in_default_dtype, history.LOADS_SAVED_DTYPE))
            journal.wrap(auto, "from_config", partial(_in_default_dtype, history.BUILDS_SAVED_DTYPE))


def _in_default_dtype(changed_in: Release, original: Any) -> Any:
    def build(cls: type, *args: Any, **kwargs: Any) -> Any:
        is_named = any(kwargs.get(name) is not None for name in ("dtype", "torch_dtype", "quantization_config"))
        date = CURRENT if is_named or _is_building.get() or not has(changed_in) else caller_date()
        if date.predates(changed_in):
            kwargs[DTYPE_KEYWORD] = torch.get_default_dtype()
        with assigned(_is_building, True):
            built = original(cls, *args, **kwargs)
        if (
            date.spans(changed_in)
            and (built[0] if isinstance(built, tuple) else built).dtype != torch.get_default_dtype()
        ):
            raise date.doubt(changed_in, "the dtype of a model that is built with none named")
        return built

    return build
