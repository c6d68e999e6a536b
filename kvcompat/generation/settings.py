"""The settings of an old caller's `generate`: whose they are, and what a length means."""

import copy
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from transformers import GenerationConfig, GenerationMixin
from transformers import __version__ as host_version

from kvcompat import history
from kvcompat.dating.callers import users_caller
from kvcompat.dating.dates import Date
from kvcompat.dating.functions import Method, named, parameter_names
from kvcompat.dating.origin import users_method
from kvcompat.dating.register import date_of_frame
from kvcompat.history.defaults import changes, default, defaults_of
from kvcompat.history.releases import Release, parse
from kvcompat.host.modules import twin
from kvcompat.host.version import RELEASE
from kvcompat.legacy.methods import generation_settings_in
from kvcompat.patching import journal

_WINS, _FILLS = "generate.model_config_wins", "generate.checkpoint_fills"
_IS_NEW, _COUNTS_EMBEDDINGS = "generate.default_length_is_new", "generate.length_counts_embeddings"
_TOKENS = "bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id"
_USUAL_LENGTH = 20


@dataclass(frozen=True)
class DatedCall:
    """A `generate` under way that is not the host's alone to interpret."""

    model: Any
    date: Date
    names_length: bool


dated_call: ContextVar[DatedCall | None] = ContextVar("dated_call", default=None)


def install() -> None:
    for name, make in (("_prepare_generation_config", _preparing), ("_prepare_generated_length", _measuring)):
        if hasattr(GenerationMixin, name) and not users_method(GenerationMixin, name):
            journal.wrap(GenerationMixin, name, make)


def is_ours(date: Date) -> bool:
    """Later releases agree with one another."""
    return date.is_old and default(_FILLS, date.first) != "unset"


def resolve(model: Any, arguments: dict[str, Any], date: Date) -> None:
    """Make the generation config of a call, the caller's or else the model's, what the old release went by."""
    given, insists = arguments.get("generation_config"), arguments.pop("use_model_defaults", None)
    config_at = partial(_remade, model) if given is None else partial(_filled, given, model.generation_config, insists)
    if date.release is None:
        # Code that edits the model's generation config was not written for the one release that ignored it.
        later = replace(date, first=max(date.first, sorted(changes(_WINS))[1]))
        outcome = lambda release: _shown(config_at(release), arguments, date.first)  # noqa: E731
        later.agreed([_WINS if given is None else _FILLS], outcome, "whose generation settings count")
    if given is None:
        model.generation_config = config_at(date.last)
    else:
        arguments["generation_config"] = config_at(date.last)


def _values(config: Any, release: Release) -> dict[str, Any]:
    """With the defaults that later releases leave unset."""
    usual = defaults_of("generation_config", release)
    is_none_meant = default(_FILLS, RELEASE) != "unset"
    own = {name: it for name, it in vars(config).items() if (it is not None or is_none_meant) and name[0] != "_"}
    return {name: it for name, it in (usual | own).items() if it is not None and name != "transformers_version"}


def _shown(config: Any, arguments: dict[str, Any], release: Release) -> dict[str, Any]:
    """The settings that can show in the result of this call."""
    inputs = (arguments.get(name) for name in ("inputs", "input_ids", "inputs_embeds"))
    is_single = [len(it) for it in inputs if it is not None][:1] == [1]
    unseen = {*arguments, *(("bos_token_id", "pad_token_id") if is_single else ())}
    values = _values(config, release)
    if not arguments.get("do_sample", values["do_sample"]):
        unseen |= {"temperature", "top_p"}
    if arguments.get("max_new_tokens") or values.get("max_new_tokens"):
        unseen.add("max_length")
    return {name: it for name, it in values.items() if name not in unseen}


def _remade(model: Any, release: Release) -> Any:
    """A generation config that was made from the model's config once followed later changes to that."""
    config, rule = model.generation_config, default(_WINS, release)
    if rule == "never" or not getattr(config, "_from_model_config", False):
        return config
    if rule == "if it has settings" and not generation_settings_in(model.config):
        return config
    if rule != "always" and getattr(config, "_original_object_hash", None) != hash(config):
        return config
    remade = GenerationConfig.from_model_config(model.config)
    return config if _values(remade, release) == _values(config, release) else remade


def _filled(given: Any, models: Any, insists: bool | None, release: Release) -> Any:
    rule, own, theirs = default(_FILLS, release), _values(given, release), _values(models, release)
    if rule == "defaults" and insists is None:
        insists = default(_FILLS, parse(models.transformers_version or host_version)) != "tokens"
    usual = defaults_of("generation_config", release) if insists else {}
    gaps = {name: it for name, it in theirs.items() if own.get(name) == usual.get(name)}
    filled = copy.copy(given)
    vars(filled).update({name: it for name, it in gaps.items() if insists or rule == "unset" or name in _TOKENS})
    return filled


def _preparing(original: Method) -> Method:
    def _prepare_generation_config(self: Any, generation_config: Any = None, *args: Any, **kwargs: Any) -> Any:
        call, frame = dated_call.get(), users_caller()
        if frame is not None and is_ours(date := date_of_frame(frame)):
            kwargs = named(("use_model_defaults",), args, kwargs) | {"generation_config": generation_config}
            resolve(self, kwargs, date)
            args, generation_config = (), kwargs.pop("generation_config")
        elif not (call and call.model is self and is_ours(call.date)):
            # The host refuses settings in a model's config, where old code may have put what it has already.
            if any(getattr(self.generation_config, name, None) != it for name, it in _refused(self).items()):
                return original(self, generation_config, *args, **kwargs)
            return original(_without_settings(self), generation_config, *args, **kwargs)
        model = twin(_without_settings(self), generation_config=generation_config or self.generation_config)
        return original(model, generation_config, *args, **kwargs)

    return _prepare_generation_config


def _refused(model: Any) -> dict[str, Any]:
    return getattr(model.config, "_get_generation_parameters", dict)()


def _without_settings(model: Any) -> Any:
    return twin(model, config=twin(model.config, _get_generation_parameters=dict)) if _refused(model) else model


def _measuring(original: Method) -> Method:
    names = parameter_names(original)

    def _prepare_generated_length(self: Any, *args: Any, **kwargs: Any) -> Any:
        call, frame, given = dated_call.get(), users_caller(), named(names, args, kwargs)
        if frame is not None:
            call = DatedCall(self, date_of_frame(frame), not given["has_default_max_length"])
        if not (call and call.model is self and is_ours(call.date)):
            return original(self, *args, **kwargs)
        config, length = given["generation_config"], given["input_ids_length"]
        is_embedded = given["model_input_name"] == "inputs_embeds" and not self.config.is_encoder_decoder
        embedded = given["inputs_tensor"].shape[1] if is_embedded and length != given["inputs_tensor"].shape[1] else 0
        lengths = partial(_lengths, call, config, length, embedded)
        config.min_length, config.max_length = call.date.agreed(
            [_IS_NEW, _COUNTS_EMBEDDINGS], lengths, "what a length counts"
        )
        return config

    return _prepare_generated_length


def _lengths(call: DatedCall, config: Any, length: int, embedded: int, release: Release) -> tuple[int, int]:
    """The least and the most that the host's sequences may come to."""
    least, most = config.min_length or 0, config.max_length or _USUAL_LENGTH
    if embedded and release >= history.NO_LEADING_BOS:
        least, most = max(least - embedded, 0), most - embedded * bool(length or default(_COUNTS_EMBEDDINGS, release))
    elif default(_IS_NEW, release) and not call.names_length and most == _USUAL_LENGTH:
        most = min(most + length, getattr(call.model.config, "max_position_embeddings", None) or most + length)
    return (
        least if config.min_new_tokens is None else config.min_new_tokens + length,
        most if config.max_new_tokens is None else config.max_new_tokens + length,
    )


def lacks(name: str) -> bool:
    """Whether the host's generation config has no such setting."""
    return name not in defaults_of("generation_config", RELEASE)
