"""Members that old code relies on and whose removal transformers has announced. A host that has them keeps its own."""

from typing import Any

from transformers import PretrainedConfig, PreTrainedModel, configuration_utils

from kvcompat.host import capabilities
from kvcompat.patching import journal


def install() -> None:
    if not capabilities.has_rope_parameters:  # earlier releases hold these as plain attributes, or never had them
        return
    from transformers import modeling_rope_utils

    for old, new in {"use_return_dict": "return_dict", "torch_dtype": "dtype"}.items():
        journal.add(PretrainedConfig, old, _alias(new))
    journal.add(PretrainedConfig, "rope_scaling", _alias("rope_parameters"))
    journal.add(PreTrainedModel, "is_gradient_checkpointing", _alias("is_activation_checkpointing"))
    for method in (gradient_checkpointing_enable, gradient_checkpointing_disable):
        journal.add(PreTrainedModel, method.__name__, method)
    journal.add(modeling_rope_utils, "rope_config_validation", rope_config_validation)
    journal.add(configuration_utils, "layer_type_validation", layer_type_validation)


def _alias(name: str) -> property:
    return property(lambda owner: getattr(owner, name), lambda owner, value: setattr(owner, name, value))


def gradient_checkpointing_enable(model: Any, gradient_checkpointing_kwargs: Any = None, **options: Any) -> None:
    model.activation_checkpointing_enable(activation_checkpointing_kwargs=gradient_checkpointing_kwargs, **options)


def gradient_checkpointing_disable(model: Any) -> None:
    model.activation_checkpointing_disable()


def rope_config_validation(config: Any, ignore_keys: Any = None) -> None:
    config.standardize_rope_params()
    config.validate_rope()


def layer_type_validation(layer_types: list[str], num_hidden_layers: int | None = None, attention: bool = True) -> None:
    if unknown := sorted(set(layer_types).difference(configuration_utils.ALLOWED_LAYER_TYPES)):
        raise ValueError(f"transformers knows no layers of the types {unknown}.")
    if num_hidden_layers not in (None, len(layer_types)):
        raise ValueError(f"There are {num_hidden_layers} layers, but {len(layer_types)} layer types.")
