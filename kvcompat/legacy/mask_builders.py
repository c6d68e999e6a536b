"""Put the old mask builders back where code imports them from."""

import importlib
import sys
from types import ModuleType

import transformers

from kvcompat.host.modules import backend_of
from kvcompat.host.structure import Structure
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


def install(family: Structure) -> None:
    home, modeling, decoder_class = _home(), family.modeling, family.decoder_class
    for name, builder in _BUILDERS.items():
        journal.add(home, name, builder)
        journal.add(modeling, name, getattr(home, name))
    journal.add(modeling, _WITH_CACHE_POSITION, masks.prepare_4d_causal_attention_mask_with_cache_position)
    revive(
        decoder_class, _WITH_CACHE_POSITION, staticmethod(masks.prepare_4d_causal_attention_mask_with_cache_position)
    )
    revive(decoder_class, "_prepare_decoder_attention_mask", masks.prepare_decoder_attention_mask)
    revive(decoder_class, "_attn_implementation", Restored(lambda decoder: backend_of(decoder.config)))
    causal_masks.install(family)
