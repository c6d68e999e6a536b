"""Config attributes that 5.0 dropped, and old config classes' own rotary settings."""

import inspect
from copy import copy
from typing import Any

from transformers import PretrainedConfig

from kvcompat import history
from kvcompat.dating.callers import accessing_frame, called_by_host, caller_date, home, is_users_frame
from kvcompat.dating.dates import CURRENT
from kvcompat.dating.origin import is_users_class, users_classes, users_function
from kvcompat.dating.probes import is_probe
from kvcompat.history.defaults import defaults_of
from kvcompat.history.releases import before
from kvcompat.host import capabilities, rope
from kvcompat.host.compiler import is_compiling
from kvcompat.legacy import config as stock_config
from kvcompat.legacy.attributes import absent, for_class
from kvcompat.loading.authorship import is_old, may_be_old
from kvcompat.patching import journal

_MOVED = ("rope_theta", "partial_rotary_factor")
_MODEL_DEFAULTS: dict[str, Any] = {
    **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id", "sep_token_id", "decoder_start_token_id")),
    **dict.fromkeys(
        ("cross_attention_hidden_size", "finetuning_task", "prefix", "task_specific_params", "tokenizer_class")
    ),
    **dict.fromkeys(("add_cross_attention", "is_decoder", "tie_encoder_decoder", "torchscript", "use_bfloat16"), False),
    "pruned_heads": {},
    "tie_word_embeddings": True,
}
_GENERATION_DEFAULTS = defaults_of("config", before(history.VERSION_FIVE))


def install() -> None:
    if capabilities.ignores_is_composition:
        journal.for_each_subclass(PretrainedConfig, _mark_composition)
    if not capabilities.has_rope_parameters:
        return
    for name, value in (_MODEL_DEFAULTS | _GENERATION_DEFAULTS).items():
        journal.add(PretrainedConfig, name, _Default(name, value))
    stock_config.install(PretrainedConfig, {name: name for name in _MOVED})
    initialiser = "__post_init__" if hasattr(PretrainedConfig, "__post_init__") else "__init__"
    journal.wrap(PretrainedConfig, initialiser, _keeping_settings)
    journal.wrap(PretrainedConfig, "from_dict", _with_field_types)
    journal.wrap(PretrainedConfig, "from_dict", _with_old_overrides)
    if "__init_subclass__" in vars(PretrainedConfig):
        journal.wrap(PretrainedConfig, "__init_subclass__", _allowing_mutable_defaults)
    journal.wrap(PretrainedConfig, "_get_generation_parameters", _unless_old)
    journal.for_each_subclass(PretrainedConfig, _adapt)


class _Default:
    """An old config class has it for everyone. Any other has it for code that would fail without it."""

    def __init__(self, name: str, value: Any) -> None:
        self.name, self.value = name, value

    def __get__(self, config: Any, owner: type | None = None) -> Any:
        if config is None:
            return for_class(self, owner, self.name)
        if not is_compiling():
            frame = accessing_frame()
            if (self.name in _MODEL_DEFAULTS or is_users_frame(frame)) and is_old(type(config)):
                return copy(self.value)
            if is_users_frame(frame) and not is_probe(frame):
                return copy(self.value)
        raise absent(owner, self.name)


def _unless_old(original: Any) -> Any:
    """transformers refuses to save, or generate with, a config that holds generation settings."""

    def _get_generation_parameters(config: Any) -> dict[str, Any]:
        found = {} if may_be_old(type(config)) else original(config)
        return {} if found and caller_date().is_before(history.VERSION_FIVE) else found

    return _get_generation_parameters


def _mark_composition(cls: Any) -> None:
    if is_users_class(cls) and vars(cls).get("is_composition") and "has_no_defaults_at_init" not in vars(cls):
        journal.set(cls, "has_no_defaults_at_init", True)


def _allowing_mutable_defaults(original: Any) -> Any:
    """Configs have become dataclasses, which refuse a field whose default is a list or a dict."""

    def __init_subclass__(cls: Any, **kwargs: Any) -> None:
        annotations = inspect.get_annotations(cls)
        if mutable := {name for name in annotations if type(vars(cls).get(name)).__hash__ is None}:
            cls.__annotations__ = {name: it for name, it in annotations.items() if name not in mutable}
        original(cls, **kwargs)

    return __init_subclass__


def _with_old_overrides(original: Any) -> Any:
    """A keyword of `from_pretrained` goes to the config only if that has such an attribute."""

    def from_dict(cls: Any, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        names = kwargs.keys() & {*_MOVED, *_GENERATION_DEFAULTS}
        date = caller_date() if names else CURRENT
        if not date.is_before(history.VERSION_FIVE):
            names &= {*_MOVED} if date.may_be_before(history.ROPE_PARAMETERS) else set()
        overrides = {name: kwargs.pop(name) for name in names}
        built = original(cls, config_dict, **kwargs)
        config = built[0] if isinstance(built, tuple) else built
        for name, value in overrides.items():
            if name in _MOVED and name not in vars(config) and "rope_theta" in rope.parameters(config):
                config.rope_parameters = {**config.rope_parameters, name: value}
            elif name in _GENERATION_DEFAULTS or name in vars(config):
                setattr(config, name, value)
            elif isinstance(built, tuple):
                built[1][name] = value
        return built

    return from_dict


def _adapt(cls: Any) -> None:
    if not is_users_class(cls):
        return
    # From 5.4, a class without a constructor is given one that skips its parent's.
    written = (vars(base)["__init__"] for base in users_classes(cls) if "__init__" in vars(base))
    inherited = next((init for init in written if users_function(init) is init), None)
    if inherited is not None and inherited is not cls.__init__ and not inspect.get_annotations(cls):
        journal.set(cls, "__init__", inherited)
    if PretrainedConfig in cls.__bases__ and is_old(cls):  # a stock config keeps the rotary settings its own way
        for name in {"rope_scaling", *_MOVED} - vars(cls).keys():
            journal.set(cls, name, _Plain())
        journal.set(cls, "rope_parameters", _RopeParameters())


class _Plain:
    """Hides the base class's property, so that the attribute is an ordinary one."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, config: Any, owner: type | None = None) -> Any:
        if config is None:
            return for_class(self, owner, self.name)
        raise absent(owner, self.name)


class _RopeParameters:
    """The old attributes, as transformers' rotary code reads them. It is neither saved nor validated."""

    def __get__(self, config: Any, owner: type | None = None) -> Any:
        if config is None:
            return for_class(self, owner, "rope_parameters")
        own = vars(config) | {name: vars(config).get(it) for name, it in config.attribute_map.items()}
        asker = None if is_compiling() else accessing_frame()
        if asker and asker.f_code.co_name == "validate_rope":
            return None
        is_being_built = asker and home(asker) == "transformers.configuration_utils"
        if is_being_built or not ("rope_theta" in own or "rope_scaling" in own):
            raise absent(owner, "rope_parameters")
        scaling = own.get("rope_scaling") or {}
        parameters = {"rope_type": scaling.get("type", "default"), "rope_theta": 10000.0}
        if "max_position_embeddings" in own and scaling:
            parameters["original_max_position_embeddings"] = own["max_position_embeddings"]
        names = *_MOVED, "original_max_position_embeddings"
        return parameters | {name: own[name] for name in names if own.get(name) is not None} | scaling

    def __set__(self, config: Any, parameters: dict[str, Any] | None) -> None:
        if is_compiling() or not called_by_host():  # transformers only puts back what it read
            _spread(config, parameters or {})


def _spread(config: Any, parameters: dict[str, Any]) -> None:
    scaling = {key: value for key, value in parameters.items() if key not in _MOVED}
    kind = scaling.pop("rope_type", scaling.get("type", "default"))
    vars(config).update({key: parameters[key] for key in _MOVED if key in parameters})
    vars(config)["rope_scaling"] = None if kind == "default" else scaling | {"type": kind}


def _share_rope(config: Any, saved: dict[str, Any], theta: float | None) -> None:
    """Settings that were saved for all layers, in a family that now has some for each kind and would use defaults."""
    parameters = vars(config).get("rope_parameters") or {}
    kinds = [name for name, value in parameters.items() if isinstance(value, dict)]
    flat = saved if saved.get("rope_theta") and saved.keys().isdisjoint(kinds) else {}
    if theta and config.model_type in history.ONE_ROPE_BASE:
        flat = flat or {"rope_theta": theta}
    if kinds and flat and caller_date().is_old:
        config.rope_parameters = {kind: parameters[kind] | flat for kind in kinds}


def _with_field_types(original: Any) -> Any:
    """Old releases checked no types, and saved a number for a flag, or a whole one for a fraction."""

    def from_dict(cls: Any, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        fields = getattr(cls, "__dataclass_fields__", {})
        for name, value in config_dict.items():
            if type(value) is int and name in fields and fields[name].type in (bool, float):
                config_dict = {**config_dict, name: fields[name].type(value)}
        return original(cls, config_dict, **kwargs)

    return from_dict


def _keeping_settings(original: Any) -> Any:
    """5.x discards generation settings, `use_cache` among them, and merges the rotary ones."""

    def initialise(config: Any, **kwargs: Any) -> None:
        if not is_old(type(config)):
            saved = dict(kwargs.get("rope_parameters") or vars(config).get("rope_parameters") or {})
            original(config, **kwargs)
            settings = {
                name: kwargs[name]
                for name, usual in _GENERATION_DEFAULTS.items()
                if kwargs.get(name) not in (None, usual)
            }
            if settings and caller_date().is_before(history.VERSION_FIVE):
                vars(config).update(settings)
            if not is_users_class(type(config)):
                _share_rope(config, saved, kwargs.get("rope_theta"))
            return
        kept = {name: kwargs[name] for name in (*_GENERATION_DEFAULTS, "use_cache") if name in kwargs}
        if isinstance(inspect.getattr_static(config, "rope_parameters", None), _RopeParameters):
            kept |= {name: kwargs.pop(name) for name in ("rope_scaling", *_MOVED) if name in kwargs}
            if saved_on_five := kwargs.pop("rope_parameters", None):
                _spread(config, saved_on_five)
        original(config, **kwargs)
        vars(config).update(kept)

    return initialise
