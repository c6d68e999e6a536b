"""Put the old mask builders back where code imports them from."""

import importlib
import sys
from types import ModuleType
from typing import Any

import transformers

from kvcompat.legacy import masks
from kvcompat.legacy.journal import journal

_HOME = "modeling_attn_mask_utils"
_BUILDERS = {
    "_prepare_4d_attention_mask": masks.expand_mask,
    "_prepare_4d_attention_mask_for_sdpa": masks.prepare_4d_attention_mask_for_sdpa,
    "_prepare_4d_causal_attention_mask": masks.prepare_4d_causal_attention_mask,
    "_prepare_4d_causal_attention_mask_for_sdpa": masks.prepare_4d_causal_attention_mask_for_sdpa,
}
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


def restore(modeling: Any, decoder_class: type) -> None:
    home = _home()
    for name, builder in _BUILDERS.items():
        journal.add(home, name, builder)
        journal.add(modeling, name, getattr(home, name))
    journal.add(modeling, _WITH_CACHE_POSITION, masks.prepare_4d_causal_attention_mask_with_cache_position)
    journal.add(decoder_class, "_prepare_decoder_attention_mask", masks.prepare_decoder_attention_mask)
