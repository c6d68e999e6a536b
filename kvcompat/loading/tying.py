"""Tie an old model's weights as it expects: through its methods, where 5.x reads a declared mapping."""

import inspect
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from transformers import PreTrainedModel, modeling_utils

from kvcompat import history
from kvcompat.dating.callers import caller_date
from kvcompat.dating.origin import defines, is_users_class
from kvcompat.dating.register import date_of_class
from kvcompat.host import capabilities
from kvcompat.loading.authorship import is_old, parts_of
from kvcompat.patching import assigned, journal

SUBJECT = "what becomes of tied weights that were saved with different values"
_HEAD = "lm_head.weight"
#: None outside a load.
_head_is_loaded: ContextVar[bool | None] = ContextVar("head_is_loaded", default=None)
#: Whether the load under way is one that gave each name a tensor of its own.
_is_placed = ContextVar("is_placed", default=False)


def install() -> None:
    if capabilities.ties_any_head:
        journal.wrap(PreTrainedModel, "_move_missing_keys_from_meta_to_cpu", _noting_missing_head)
        journal.wrap(PreTrainedModel, "_tie_or_clone_weights", _sparing_undeclared_head)
    if capabilities.loads_on_meta_device:
        journal.set(PreTrainedModel, "_tie_or_clone_weights", _tie_or_clone_weights)
        journal.wrap(PreTrainedModel, "get_expanded_tied_weights_keys", _reading_ties)
        journal.wrap(PreTrainedModel, "tie_weights", _tying_by_methods)
        journal.wrap(PreTrainedModel, "save_pretrained", _saving_shared)
        journal.wrap(modeling_utils, "_get_tied_weight_keys", _accepting_lists)


def adapt(cls: Any) -> None:
    """Let an override of `tie_weights` that takes no arguments be called with those of 5.x."""
    if not defines(cls, "tie_weights") or len(inspect.signature(cls.tie_weights, follow_wrapped=False).parameters) > 1:
        return

    def with_arguments(override: Any) -> Any:
        def tie_weights(model: Any, missing_keys: set[str] | None = None, recompute_mapping: bool = True) -> None:
            if missing_keys is not None:
                PreTrainedModel.tie_weights(model, missing_keys, recompute_mapping)
            override(model)

        return tie_weights

    journal.wrap(cls, "tie_weights", with_arguments)


def settle(model: Any) -> None:
    """Tie a model that is about to be loaded, so that the loader knows which weights a checkpoint may leave out."""
    for part in reversed(parts_of(model)):
        part.all_tied_weights_keys  # noqa: B018 (runs a missing post_init)
        if _ties_by_methods(part):
            part.tie_weights()
    model.all_tied_weights_keys = model.get_expanded_tied_weights_keys(all_submodels=True)


def _ties_by_methods(model: Any) -> bool:
    declared = model._tied_weights_keys
    if not isinstance(declared, dict):
        return bool(declared) or is_old(type(model))
    if defines(type(model), "_tied_weights_keys") or not is_old(type(model)):
        return False
    # A stock mapping, which the subclass has outgrown if it keeps its embeddings elsewhere.
    names = dict(model.named_parameters(remove_duplicate=False))
    return any(name.endswith(".weight") and name not in names for pair in declared.items() for name in pair)


def _declares_head(model: Any) -> bool:
    """Before 4.54, an attribute named `lm_head` was not enough."""
    inherited = type(model).get_output_embeddings is PreTrainedModel.get_output_embeddings
    return not inherited or bool(model._tied_weights_keys)


def _tie_or_clone_weights(model: Any, output_embeddings: Any, input_embeddings: Any) -> None:
    weight = input_embeddings.weight
    output_embeddings.weight = torch.nn.Parameter(weight.clone()) if vars(model.config).get("torchscript") else weight
    model._adjust_bias(output_embeddings, input_embeddings)


def shared_parameters(model: Any) -> dict[str, str]:
    """Each later name of a parameter, and its first."""
    names = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names[id(parameter)].append(name)
    return {other: first for first, *others in names.values() for other in others}


def _reading_ties(original: Any) -> Any:
    def get_expanded_tied_weights_keys(model: Any, all_submodels: bool = False) -> dict[str, str]:
        if all_submodels or not _ties_by_methods(model):
            return original(model, all_submodels)
        return shared_parameters(model)

    return get_expanded_tied_weights_keys


def _tying_by_methods(original: Any) -> Any:
    def tie_weights(model: Any, missing_keys: set[str] | None = None, recompute_mapping: bool = True) -> None:
        if missing_keys is not None and (_ties_by_methods(model) or caller_date().is_old):
            _tie_copies(model, missing_keys)
        if not _ties_by_methods(model):
            original(model, missing_keys, recompute_mapping)
            return
        original(model, missing_keys, recompute_mapping)
        # A load has tied what was declared. It leaves a head that the checkpoint lacks, as one from 4.54 to 4.57 may.
        wants_tie = _declares_head(model) if missing_keys is None else _HEAD in missing_keys
        is_tied = wants_tie and getattr(model.config, "tie_word_embeddings", True)
        if is_tied and (head := model.get_output_embeddings()) is not None:
            model._tie_or_clone_weights(head, model.get_input_embeddings())
            (missing_keys or set()).discard(_HEAD)
        for module in model.modules():
            if defines(type(module), "_tie_weights"):
                module._tie_weights()
        model.all_tied_weights_keys = model.get_expanded_tied_weights_keys(all_submodels=True)

    return tie_weights


def _tie_copies(model: Any, missing_keys: set[str]) -> None:
    """Old checkpoints hold a tied weight under each of its names. 5.x may leave those untied, even if equal."""
    for target, source in model.all_tied_weights_keys.items():
        copy, weight = model.get_parameter_or_buffer(target), model.get_parameter_or_buffer(source)
        if missing_keys & {target, source} or copy.is_meta or weight.is_meta:
            continue
        date = caller_date()
        if torch.equal(copy.to(weight.device), weight):
            missing_keys.add(target)
        elif date.default("weights.ties_unequal", SUBJECT):
            # Loaded into one tensor, the later of the two stayed.
            keeps_target = not _is_placed.get() and date.default("weights.loads_into_tie", SUBJECT)
            missing_keys.add(source if keeps_target else target)


def _accepting_lists(original: Any) -> Any:
    def _get_tied_weight_keys(model: Any) -> list[str]:
        if not any(is_users_class(type(part)) for part in parts_of(model)):
            return original(model)
        declared = ((prefix, getattr(module, "_tied_weights_keys", None)) for prefix, module in model.named_modules())
        keys = [f"{prefix}.{key}".lstrip(".") for prefix, keys in declared for key in keys or ()]
        return keys or [*shared_parameters(model)]

    return _get_tied_weight_keys


def is_placed(kwargs: dict[str, Any]) -> bool:
    return any(kwargs.get(name) not in (None, False) for name in ("device_map", "low_cpu_mem_usage"))


@contextmanager
def in_load(kwargs: dict[str, Any]) -> Iterator[None]:
    with assigned(_head_is_loaded, True), assigned(_is_placed, is_placed(kwargs)):
        yield


def _saving_shared(original: Any) -> Any:
    """`safe_serialization=False` let a model hold a tensor under several names. 5.x always writes safetensors."""

    def save_pretrained(model: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("safe_serialization") is False:
            state, declared = dict(kwargs.get("state_dict") or model.state_dict()), model.all_tied_weights_keys
            for name in shared_parameters(model).keys() & state.keys() - declared.keys():
                state[name] = state[name].clone()
            kwargs["state_dict"] = state
        return original(model, *args, **kwargs)

    return save_pretrained


def _noting_missing_head(original: Any) -> Any:
    def _move_missing_keys_from_meta_to_cpu(model: Any, missing_keys: list[str], *args: Any, **kwargs: Any) -> None:
        original(model, missing_keys, *args, **kwargs)
        if any(key.endswith(_HEAD) for key in missing_keys):
            _head_is_loaded.set(False)

    return _move_missing_keys_from_meta_to_cpu


def _sparing_undeclared_head(original: Any) -> Any:
    """Such a head is tied only if the checkpoint has no weights for it, which the tie would otherwise replace."""

    def _tie_or_clone_weights(model: Any, output_embeddings: Any, input_embeddings: Any) -> None:
        is_head = is_users_class(type(model)) and output_embeddings is model._modules.get("lm_head")
        is_loaded, is_early = _head_is_loaded.get(), date_of_class(type(model)).is_before(history.TIES_ANY_HEAD.first)
        is_spared = is_head and (is_early if is_loaded is None else is_loaded)
        if not is_spared or _declares_head(model):
            original(model, output_embeddings, input_embeddings)

    return _tie_or_clone_weights
