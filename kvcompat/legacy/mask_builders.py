"""Put the old mask builders back where code imports them from."""

import importlib
import sys
from types import ModuleType
from typing import Any

import transformers

from kvcompat.host.modules import backend_of
from kvcompat.legacy import causal_masks
from kvcompat.legacy.attributes import Restored, revive
from kvcompat.ops import masks
from kvcompat.patching import journal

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


def install(modeling: Any, decoder_class: type, in_use: list[tuple[Any, str]]) -> None:
    home = _home()
    for name, builder in _BUILDERS.items():
        journal.add(home, name, builder)
        journal.add(modeling, name, getattr(home, name))
    journal.add(modeling, _WITH_CACHE_POSITION, masks.prepare_4d_causal_attention_mask_with_cache_position)
    revive(
        decoder_class, _WITH_CACHE_POSITION, staticmethod(masks.prepare_4d_causal_attention_mask_with_cache_position)
    )
    revive(decoder_class, "_prepare_decoder_attention_mask", masks.prepare_decoder_attention_mask)
    for name, backend in (("_use_sdpa", "sdpa"), ("_use_flash_attention_2", "flash_attention_2")):
        revive(decoder_class, name, Restored(lambda decoder, it=backend: backend_of(decoder.config) == it))  # type: ignore[misc]
    revive(decoder_class, "_attn_implementation", Restored(lambda decoder: backend_of(decoder.config)))
    causal_masks.install(modeling, decoder_class, in_use)


def install_shared() -> None:
    """What belongs to no family that is bridged. Hub models of other kinds borrow Bloom's builders."""
    causal_masks.install_builders()
    bloom = importlib.import_module("transformers.models.bloom.modeling_bloom")
    journal.add(bloom, "_make_causal_mask", masks.make_boolean_causal_mask)
    journal.add(bloom, "_expand_mask", masks.expand_bloom_mask)
