"""Keep old modules' buffers right when weights are loaded."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from kvcompat.host.version import LOADS_ON_META_DEVICE
from kvcompat.legacy.journal import journal

# Constants that some releases saved with the weights, and others did not.
_DERIVED_BUFFERS = ("bias", "masked_bias", "rotary_emb.inv_freq")


def tolerate_derived_buffers(layer_class: type, attention_attribute: str, is_legacy: Callable[[Any], bool]) -> None:
    """Old converters reload weights strictly, so their modules and the checkpoint must agree on these buffers."""

    def reconciling(original: Any) -> Any:
        def _load_from_state_dict(layer: Any, state: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
            attention = getattr(layer, attention_attribute)
            if is_legacy(attention):
                expected, buffers = attention.state_dict(keep_vars=True), dict(attention.named_buffers())
                for name in _DERIVED_BUFFERS:
                    key = f"{prefix}{attention_attribute}.{name}"
                    if name not in expected:
                        state.pop(key, None)
                    elif name in buffers:
                        state.setdefault(key, buffers[name])
            original(layer, state, prefix, *args, **kwargs)

        return _load_from_state_dict

    journal.wrap(layer_class, "_load_from_state_dict", reconciling)


@contextlib.contextmanager
def _parameters_on_meta() -> Iterator[None]:
    """Build a model without its weights, but with whatever else its constructors compute."""
    thread = threading.get_ident()

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        if threading.get_ident() != thread or parameter.is_meta:
            return None
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with torch.nn.modules.module.register_module_parameter_registration_hook(to_meta):
        yield


def keep_computed_buffers(has_old_modules: Callable[[type], bool]) -> None:
    """5.x builds a model on the meta device, and leaves the buffers that a checkpoint lacks uninitialised."""
    if not LOADS_ON_META_DEVICE:
        return

    def building_for_real(original: Any) -> Any:
        def get_init_context(cls: type, *args: Any, **kwargs: Any) -> list[Any]:
            contexts = original(cls, *args, **kwargs)
            if not has_old_modules(cls):
                return contexts
            return [_parameters_on_meta() if isinstance(entry, torch.device) else entry for entry in contexts]

        return get_init_context

    def keeping_buffers(original: Any) -> Any:
        def _move_missing_keys_from_meta_to_device(model: Any, *args: Any, **kwargs: Any) -> None:
            computed = dict(model.named_buffers(remove_duplicate=False)) if has_old_modules(type(model)) else {}
            original(model, *args, **kwargs)
            for name, buffer in computed.items():
                blank = model.get_buffer(name)
                if blank is not buffer and not buffer.is_meta:
                    blank.copy_(buffer)

        return _move_missing_keys_from_meta_to_device

    journal.wrap(PreTrainedModel, "get_init_context", building_for_real)
    journal.wrap(PreTrainedModel, "_move_missing_keys_from_meta_to_device", keeping_buffers)
