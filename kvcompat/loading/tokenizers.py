"""The tokenizer classes that come with hub models, and the tokenizer methods that those models call."""

import inspect
from functools import partial
from typing import Any

from transformers.tokenization_utils_base import PreTrainedTokenizerBase

from kvcompat.dating.origin import is_users_class
from kvcompat.legacy.attributes import revive
from kvcompat.patching import journal

_POSTPONED = "_kvcompat_postponed"


def install() -> None:
    journal.for_each_subclass(PreTrainedTokenizerBase, _adapt)
    if hasattr(PreTrainedTokenizerBase, "batch_encode_plus"):
        return
    for method in (encode_plus, batch_encode_plus):
        revive(PreTrainedTokenizerBase, method.__name__, method)
    journal.wrap(PreTrainedTokenizerBase, "__getattr__", _reading_additional_tokens)


def _adapt(cls: Any) -> None:
    if not is_users_class(cls):
        return
    if "__init__" in vars(cls) and hasattr(cls, "_add_tokens"):
        journal.wrap(cls, "__init__", _reading_vocabulary_last)
        for name in filter(partial(hasattr, cls), ("_add_tokens", "_update_total_vocab_size")):
            journal.wrap(cls, name, _postponing)
    if "_pad" in vars(cls) and not {"padding_side", "kwargs"} & inspect.signature(cls._pad).parameters.keys():
        journal.wrap(cls, "_pad", _taking_side)


def _reading_vocabulary_last(original: Any) -> Any:
    """From 4.34 the base constructor reads the vocabulary, which older subclasses load only after calling it."""

    def __init__(tokenizer: Any, *args: Any, **kwargs: Any) -> None:
        if _POSTPONED in vars(tokenizer):
            original(tokenizer, *args, **kwargs)
            return
        vars(tokenizer)[_POSTPONED] = []
        try:
            original(tokenizer, *args, **kwargs)
        finally:
            postponed = vars(tokenizer).pop(_POSTPONED)
        for call in postponed:
            call()
        if vars(tokenizer).get("special_tokens_pattern") == "cls_sep" and tokenizer.cls_token is None:
            tokenizer.special_tokens_pattern = "none"  # 5.0 and 5.1 would put None around every text

    return __init__


def _postponing(original: Any) -> Any:
    def read_vocabulary(tokenizer: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(tokenizer, *args, **kwargs)
        except (AttributeError, TypeError):  # on 5.x, a property that fails gives the property itself
            if _POSTPONED not in vars(tokenizer):
                raise
        vars(tokenizer)[_POSTPONED].append(lambda: original(tokenizer, *args, **kwargs))
        return 0

    return read_vocabulary


def _taking_side(original: Any) -> Any:
    """From 4.45 each call names the side, which an old override reads from the tokenizer."""

    def _pad(tokenizer: Any, *args: Any, padding_side: str | None = None, **kwargs: Any) -> Any:
        usual = tokenizer.padding_side
        tokenizer.padding_side = padding_side or usual
        try:
            return original(tokenizer, *args, **kwargs)
        finally:
            tokenizer.padding_side = usual

    return _pad


def encode_plus(tokenizer: Any, text: Any, text_pair: Any = None, *args: Any, **kwargs: Any) -> Any:
    """A list of strings is one sequence of tokens here, where a call takes it for a batch."""
    if not kwargs.get("is_split_into_words"):
        text, text_pair = (
            tokenizer.convert_tokens_to_ids(part) if isinstance(part, list) and isinstance(part[0], str) else part
            for part in (text, text_pair)
        )
    return tokenizer(text, text_pair, None, None, *args, **kwargs)


def batch_encode_plus(tokenizer: Any, batch_text_or_text_pairs: Any, *args: Any, **kwargs: Any) -> Any:
    return tokenizer(batch_text_or_text_pairs, None, None, None, *args, **kwargs)


def _reading_additional_tokens(original: Any) -> Any:
    def __getattr__(tokenizer: Any, name: str) -> Any:
        return original(tokenizer, name.replace("additional_special_tokens", "extra_special_tokens"))

    return __getattr__
