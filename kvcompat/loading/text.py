"""How a stock tokenizer splits, joins and returns text for an old caller."""

import json
from functools import partial
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from transformers.tokenization_utils_base import PreTrainedTokenizerBase

from kvcompat.dating.callers import caller_date, users_caller
from kvcompat.dating.functions import Method, parameter_names
from kvcompat.dating.origin import is_users_class
from kvcompat.dating.register import date_of_frame
from kvcompat.history.defaults import default
from kvcompat.host.version import RELEASE
from kvcompat.patching import journal

_CLEANS, _CLEANS_BPE, _FOLLOWS_FILE = "tokenizer.cleans_up", "tokenizer.cleans_up_bpe", "tokenizer.follows_its_file"
_GIVES_DICT = "tokenizer.chat_gives_dict"
_SETTING = "clean_up_tokenization_spaces"
#: On a tokenizer whose builder's date leaves the clean-up open: that date.
_UNSURE = "_kvcompat_unsure"
#: These built their template from `add_bos_token`. By default it was on, and the clean-up off.
_LIKE_LLAMA = "Llama", "CodeLlama", "Gemma", "Cohere"


def install() -> None:
    if not default(_CLEANS, RELEASE):
        journal.wrap(PreTrainedTokenizerBase, "__init__", _cleaning_as_before)
        journal.wrap(PreTrainedTokenizerBase, "decode", _refusing_to_guess)
    if not default(_FOLLOWS_FILE, RELEASE):
        journal.wrap(PreTrainedTokenizerBase, "_from_pretrained", _following_its_file)
    if default(_GIVES_DICT, RELEASE):
        journal.wrap(PreTrainedTokenizerBase, "apply_chat_template", _giving_ids)


def _cleaning_as_before(original: Method) -> Method:
    def __init__(tokenizer: Any, *args: Any, **kwargs: Any) -> None:
        original(tokenizer, *args, **kwargs)
        if not (date := caller_date()).is_old:
            return
        if _SETTING not in kwargs and default(_CLEANS, date.last):
            setattr(tokenizer, _SETTING, True)
        elif _SETTING not in kwargs and date.is_unsure_of(_CLEANS):
            vars(tokenizer)[_UNSURE] = date
        if default(_CLEANS_BPE, date.first) and not default(_CLEANS_BPE, RELEASE):
            setattr(tokenizer, f"{_SETTING}_for_bpe_even_though_it_will_corrupt_output", True)

    return __init__


def _refusing_to_guess(original: Method) -> Method:
    def decode(tokenizer: Any, *args: Any, **kwargs: Any) -> Any:
        text, date = original(tokenizer, *args, **kwargs), vars(tokenizer).get(_UNSURE)
        is_open = date is not None and len(args) < 3 and kwargs.get(_SETTING) is None
        if is_open and text != original(tokenizer, *args, **kwargs | {_SETTING: True}):
            date.default(_CLEANS, "whether decoding drops the space before punctuation")
        return text

    return decode


def _following_its_file(original: Method) -> Method:
    """A class such as LlamaTokenizer now takes only the vocabulary from tokenizer.json, and splits in its own way."""

    def _from_pretrained(cls: Any, files: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        path, config = files.get("tokenizer_file"), files.get("tokenizer_config_file")
        tokenizer: Any = original(cls, files, *args, **kwargs)
        date = caller_date()
        is_rebuilt = path and hasattr(tokenizer, "backend_tokenizer") and not is_users_class(cls)
        if is_rebuilt and date.is_old and default(_FOLLOWS_FILE, date.first) and not kwargs.get("from_slow"):
            before = _sample(tokenizer)
            _take_parts(tokenizer, Tokenizer.from_file(str(path)), kwargs)
            settings = (json.loads(Path(config).read_bytes()) if config else {}) | kwargs
            if (settings.get("tokenizer_class") or cls.__name__).startswith(_LIKE_LLAMA):
                tokenizer.__dict__.pop(_UNSURE, None)
                setattr(tokenizer, _SETTING, settings.get(_SETTING, False))
                tokenizer.add_bos_token = settings.get("add_bos_token", True)
                tokenizer.add_eos_token = settings.get("add_eos_token", False)
            if before != _sample(tokenizer):
                date.default(_FOLLOWS_FILE, "whether a tokenizer splits as its tokenizer.json says")
        return tokenizer

    return _from_pretrained


def _sample(tokenizer: Any) -> list[int]:
    return tokenizer.backend_tokenizer.encode(f" It's 2024,\n\n  naïve{tokenizer.eos_token or ''}\uff21 x").ids


def _take_parts(tokenizer: Any, saved: Any, kwargs: dict[str, Any]) -> None:
    """Except those that a setting of the tokenizer's own has always overruled."""
    backend = tokenizer.backend_tokenizer
    has_prefix_setting = all(hasattr(it.pre_tokenizer, "add_prefix_space") for it in (saved, backend))
    if has_prefix_setting:
        saved.pre_tokenizer.add_prefix_space = backend.pre_tokenizer.add_prefix_space
    elif kwargs.get("add_prefix_space") is not None:
        return
    if not all(hasattr(it.normalizer, "lowercase") for it in (saved, backend)):
        backend.normalizer = saved.normalizer
    backend.model, backend.pre_tokenizer, backend.decoder = saved.model, saved.pre_tokenizer, saved.decoder


def _giving_ids(original: Method) -> Method:
    place = parameter_names(original).index("return_dict")

    def apply_chat_template(tokenizer: Any, *args: Any, **kwargs: Any) -> Any:
        call, frame = partial(original, tokenizer, *args, **kwargs), users_caller()
        if frame is None or "return_dict" in kwargs or len(args) > place or not kwargs.get("tokenize", True):
            return call()
        return call(return_dict=date_of_frame(frame).default(_GIVES_DICT, "what apply_chat_template returns"))

    return apply_chat_template
