"""Put the old mask builders back where code imports them from."""

import importlib
import sys
from types import ModuleType
from typing import Any

import transformers

from kvcompat.dating.callers import caller_date
from kvcompat.dating.functions import named
from kvcompat.history.defaults import default
from kvcompat.host.compiler import is_compiling
from kvcompat.host.modules import backend_of
from kvcompat.host.structure import Structure
from kvcompat.host.version import RELEASE
from kvcompat.legacy import causal_masks, mask_converter
from kvcompat.legacy.attributes import Restored, revive
from kvcompat.ops import masks
from kvcompat.patching import journal

_HOME = "modeling_attn_mask_utils"
_COUNTS_QUERY = "masks.window_counts_query"
_WITH_CACHE_POSITION = "_prepare_4d_causal_attention_mask_with_cache_position"


def _home() -> ModuleType:
    name = f"transformers.{_HOME}"
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError:  # absent before 4.35, and announced for removal
        module = sys.modules[name] = ModuleType(name)
        journal.on_undo(lambda: sys.modules.__delitem__(name))
        journal.set(transformers, _HOME, module)
        return module


def install_home() -> None:
    home = _home()
    for name, value in mask_converter.NAMES.items():
        journal.add(home, name, value)
    converter = home.AttentionMaskConverter
    if converter is mask_converter.AttentionMaskConverter or not default(_COUNTS_QUERY, RELEASE):
        journal.wrap(converter, "_make_causal_mask", _with_old_window)


def _with_old_window(original: Any) -> Any:
    """A window of three showed three keys, and later shows the query's own and three more."""

    def _make_causal_mask(*args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return original(*args, **kwargs)
        given = named(("input_ids_shape", "dtype", "device", "past_key_values_length", "sliding_window"), args, kwargs)
        window, keys = (
            given.get("sliding_window"),
            given["input_ids_shape"][-1] + given.get("past_key_values_length", 0),
        )
        if window is not None and window < keys:
            given["sliding_window"] -= caller_date().default(_COUNTS_QUERY, "the width of a sliding window")
        return original(**given)

    return _make_causal_mask


def install(family: Structure) -> None:
    home, modeling, decoder_class = _home(), family.modeling, family.decoder_class
    for name in mask_converter.BUILDERS:
        journal.add(modeling, name, getattr(home, name))
    journal.add(modeling, _WITH_CACHE_POSITION, masks.prepare_4d_causal_attention_mask_with_cache_position)
    revive(
        decoder_class, _WITH_CACHE_POSITION, staticmethod(masks.prepare_4d_causal_attention_mask_with_cache_position)
    )
    revive(decoder_class, "_prepare_decoder_attention_mask", masks.prepare_decoder_attention_mask)
    revive(decoder_class, "_attn_implementation", Restored(lambda decoder: backend_of(decoder.config)))
    causal_masks.install(family)
