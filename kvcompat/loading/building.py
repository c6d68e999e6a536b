"""`from_pretrained` for classes whose constructors compute more than the checkpoint holds.

Later releases build a model on the meta device, blank whatever the checkpoint lacks, and count on `_init_weights` both
to refill that and to spare the rest. Old code did neither.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedModel
from transformers.integrations import is_deepspeed_zero3_enabled

from kvcompat.bridge.families import families_behind
from kvcompat.bridge.stock import rotaries
from kvcompat.dating.origin import is_users_class, users_method
from kvcompat.host import capabilities
from kvcompat.host.loading import withholds_weights
from kvcompat.legacy.attributes import for_class
from kvcompat.loading import tying
from kvcompat.loading.authorship import is_old, parts_of
from kvcompat.patching import assigned, journal

_FILLED = "_is_hf_initialized"
#: How many elements of the matrices that the user's modules make are kept, in case the checkpoint lacks them.
_MATRIX_BUDGET = 2**25


@dataclass
class _Build:
    models: list[Any] = field(default_factory=list)
    budget: int = _MATRIX_BUDGET


_build: ContextVar[_Build | None] = ContextVar("build", default=None)


def install() -> None:
    if not capabilities.builds_without_weights:
        return

    def building_for_real(original: Any) -> Any:
        def get_init_context(cls: type, *args: Any, **kwargs: Any) -> list[Any]:
            contexts = original(cls, *args, **kwargs)
            runs_users_code = is_users_class(cls) or _may_build_old_modules(cls) or _may_wrap_users_model(cls)
            if not runs_users_code or is_deepspeed_zero3_enabled():
                return contexts
            return [*(context for context in contexts if not withholds_weights(context)), _building()]

        return get_init_context

    journal.wrap(PreTrainedModel, "get_init_context", building_for_real)
    if capabilities.loads_on_meta_device:
        journal.wrap(PreTrainedModel, "init_weights", _unless_building)
        journal.wrap(PreTrainedModel, "_move_missing_keys_from_meta_to_device", _keeping_computed)
        journal.wrap(PreTrainedModel, "_initialize_missing_keys", _sparing_loaded)
        journal.set(PreTrainedModel, "all_tied_weights_keys", _LatePostInit())


def _may_build_old_modules(model_class: type) -> bool:
    """Whether this is a model of a known family whose construction runs the user's code."""
    for family in families_behind(model_class):
        built = model_class, getattr(family.modeling, family.attention_class.__name__)
        constructors = model_class, family.decoder_class, family.layer_class, family.attention_class
        if any(map(is_users_class, built)) or any(users_method(cls, "__init__") for cls in constructors):
            return True
        if rotaries.runs_users_code(family):
            return True
    return False


def _may_wrap_users_model(cls: Any) -> bool:
    """A stock composite builds its parts through the Auto classes, with which the user's can be registered."""
    is_composite = AutoConfig in getattr(cls.config_class, "sub_configs", {}).values()
    return is_composite and any(map(is_users_class, CONFIG_MAPPING._extra_content.values()))


@contextlib.contextmanager
def _building() -> Iterator[None]:
    """Build a model without its large weights, but with whatever else its constructors compute."""
    build = _Build()

    def withhold(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        if _build.get() is not build or parameter.is_meta or parameter.dim() < 2 or hasattr(parameter, _FILLED):
            return None
        if is_users_class(type(module)) and parameter.numel() <= build.budget:
            build.budget -= parameter.numel()
            return None
        return _on_meta(parameter)

    with (
        assigned(_build, build),
        torch.nn.modules.module.register_module_parameter_registration_hook(withhold),
        # Building on that device draws no numbers.
        torch.random.fork_rng(devices=[], enabled=capabilities.loads_on_meta_device),
    ):
        yield
    if build.models and any(is_old(type(model)) for model in build.models):
        tying.settle(build.models[0])


def _on_meta(tensor: Any) -> Any:
    twin = torch.Tensor._make_subclass(type(tensor), tensor.data.to("meta"), tensor.requires_grad)
    vars(twin).update(vars(tensor))
    return twin


def outside_any_build() -> contextlib.AbstractContextManager[None]:
    """A constructor may load a part of its model, such as a vision tower, from a checkpoint of its own."""
    return assigned(_build, None)


def note_model(model: Any) -> None:
    if capabilities.loads_on_meta_device and (build := _build.get()):
        build.models.append(model)


def _unless_building(original: Any) -> Any:
    def init_weights(model: Any) -> None:
        if _build.get() is None:
            original(model)

    return init_weights


class _LatePostInit:
    """Does the bookkeeping of a `post_init` that was never called, when its result is first needed."""

    def __get__(self, model: Any, owner: type | None = None) -> Any:
        if model is None:
            return for_class(self, owner, "all_tied_weights_keys")
        if not is_users_class(type(model)):
            raise AttributeError("all_tied_weights_keys")
        vars(model)["init_weights"] = lambda: None
        try:
            PreTrainedModel.post_init(model)
        finally:
            del vars(model)["init_weights"]
        return model.all_tied_weights_keys


def _tensors(model: nn.Module) -> Iterator[tuple[dict[str, Any], str, torch.Tensor]]:
    """Each parameter and buffer, after the dictionary that holds it and its name there."""
    for module in model.modules():
        for store in (module._parameters, module._buffers):
            yield from ((store, name, tensor) for name, tensor in store.items() if tensor is not None)


def _keeping_computed(original: Any) -> Any:
    def _move_missing_keys_from_meta_to_device(model: Any, *args: Any, **kwargs: Any) -> None:
        computed = [entry for entry in _tensors(model) if not entry[2].is_meta]
        original(model, *args, **kwargs)
        has_old_part = any(is_old(type(part)) for part in parts_of(model))
        for store, name, tensor in computed:
            if (blank := store[name]) is not tensor and blank.shape == tensor.shape:
                blank.data.copy_(tensor.data)
                is_final = not isinstance(tensor, nn.Parameter) and has_old_part
                if is_final or hasattr(tensor, _FILLED):
                    setattr(blank, _FILLED, True)

    return _move_missing_keys_from_meta_to_device


def _sparing_loaded(original: Any) -> Any:
    """An old `_init_weights` writes through `.data`, which transformers cannot guard. It meets stand-ins instead."""

    def _initialize_missing_keys(model: Any, *args: Any, **kwargs: Any) -> None:
        if not any(is_users_class(type(part)) for part in parts_of(model)):
            original(model, *args, **kwargs)
            return
        for module in model.modules():
            if all(getattr(tensor, _FILLED, False) for _, _, tensor in _tensors(module)):
                setattr(module, _FILLED, True)
        filled = [entry for entry in _tensors(model) if getattr(entry[2], _FILLED, False)]
        plain = [entry for entry in filled if type(entry[2]) in (nn.Parameter, torch.Tensor)]
        for store, name, tensor in plain:
            store[name] = _on_meta(tensor)
        try:
            original(model, *args, **kwargs)
        finally:
            for store, name, tensor in plain:
                store[name] = tensor

    return _initialize_missing_keys
