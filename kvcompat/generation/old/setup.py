"""The stock methods with which a `generate` of one's own sets itself up."""

from typing import Any

import torch
from transformers import GenerationConfig, GenerationMixin

from kvcompat import history
from kvcompat.dating.callers import users_caller
from kvcompat.dating.functions import Method, accepted, named, parameter_names
from kvcompat.dating.origin import users_method
from kvcompat.dating.register import date_of_frame
from kvcompat.host import generation as host
from kvcompat.host.cache import given_cache, without_cache
from kvcompat.legacy.attributes import revive
from kvcompat.legacy.beams import listed
from kvcompat.patching import journal


def install() -> None:
    for method in (_validate_model_class, _validate_assistant, _get_generation_mode, _get_decoder_start_token_id):
        revive(GenerationMixin, method.__name__, method)
    for name, make in {
        "_prepare_attention_mask_for_generation": _masking,
        "_prepare_decoder_input_ids_for_generation": _starting,
        "_prepare_cache_for_generation": _caching,
        "_has_unfinished_sequences": _lenient,
        "_validate_generated_length": _completing,
    }.items():
        if hasattr(GenerationMixin, name) and not users_method(GenerationMixin, name):
            journal.wrap(GenerationMixin, name, _for_users(make))


def _for_users(make: Any) -> Any:
    def wrap(original: Method) -> Method:
        adapted = make(original)
        return lambda *args, **kwargs: (adapted if users_caller() else original)(*args, **kwargs)

    return wrap


def _validate_model_class(self: Any) -> None:
    if not self.can_generate():
        raise TypeError(f"{type(self).__name__} has no language-model head, so it cannot generate.")


def _validate_assistant(
    self: Any, assistant_model: Any, tokenizer: Any = None, assistant_tokenizer: Any = None
) -> None:
    if assistant_model is not None and assistant_tokenizer is None:
        sizes = {model.config.get_text_config().vocab_size for model in (self, assistant_model)}
        if len(sizes) > 1:
            raise ValueError("The model and its assistant have different vocabularies, and no tokenizers were given.")


def _get_generation_mode(self: Any, generation_config: Any, assistant_model: Any = None) -> Any:
    return host.completed(self, generation_config).get_generation_mode(assistant_model)


def _get_decoder_start_token_id(self: Any, decoder_start_token_id: Any = None, bos_token_id: Any = None) -> Any:
    own = self.generation_config
    for token in (decoder_start_token_id, own.decoder_start_token_id, bos_token_id, own.bos_token_id):
        if token is not None:
            return token
    raise ValueError("An encoder-decoder needs a `decoder_start_token_id` or a `bos_token_id` to generate.")


def _masking(original: Method) -> Method:
    """It took the padding and the end token, as numbers and later as tensors."""

    def prepare(self: Any, *args: Any, **kwargs: Any) -> Any:
        if "generation_config" in kwargs or any(isinstance(it, GenerationConfig) for it in args):
            return original(self, *args, **kwargs)
        given = named(("inputs", "pad_token_id", "eos_token_id"), args, kwargs)
        inputs, pads = given["inputs"], listed(given["pad_token_id"])
        is_ids = inputs.dim() == 2 and inputs.dtype in (torch.int, torch.long)
        if is_ids and pads and pads[0] not in listed(given["eos_token_id"]):
            return (inputs != pads[0]).long()
        return torch.ones(inputs.shape[:2], dtype=torch.long, device=inputs.device)

    return prepare


def _starting(original: Method) -> Method:
    def prepare(self: Any, *args: Any, **kwargs: Any) -> Any:
        if "bos_token_id" in parameter_names(original):
            return original(self, *args, **kwargs)
        given = named(parameter_names(original), args, kwargs)
        start = _get_decoder_start_token_id(self, given.get("decoder_start_token_id"), given.pop("bos_token_id", None))
        start = torch.as_tensor(start, device=given.get("device") or self.device)
        return original(self, **given | {"decoder_start_token_id": start})

    return prepare


def _caching(original: Method) -> Method:
    """It took the assistant and the device, and left the cache under the name of its time."""
    names = parameter_names(original)

    def prepare(self: Any, *args: Any, **kwargs: Any) -> Any:
        frame = users_caller()
        if frame is None or not (date := date_of_frame(frame)).is_old:
            return original(self, *args, **kwargs)
        given = named((*names[:5], "device"), args, kwargs)
        own = given["model_kwargs"]
        cache, given["generation_config"] = given_cache(own), host.completed(self, given["generation_config"])
        assistant = given.pop("assistant_model", given.get(names[2]))
        if names[2] == "generation_mode" and not isinstance(assistant, str):
            assistant = given["generation_config"].get_generation_mode(assistant)
        hosts = without_cache(own) | ({} if cache is None else {host.CACHE_KEYWORD: cache})
        original(self, **accepted(original, given | {names[2]: assistant, "model_kwargs": hosts}))
        own.update(without_cache(hosts))
        if (cache := given_cache(hosts)) is not None:
            own["cache" if "cache" in own else history.cache_keyword(date.first)] = cache
        return None

    return prepare


def _lenient(original: Method) -> Method:
    return lambda self, *args, **kwargs: original(self, *args[:3], **accepted(original, kwargs))


def _completing(original: Method) -> Method:
    def method(self: Any, generation_config: Any, *args: Any, **kwargs: Any) -> Any:
        return original(self, host.completed(self, generation_config), *args, **kwargs)

    return method
