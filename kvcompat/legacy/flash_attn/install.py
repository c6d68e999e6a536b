"""Put the stand-in where programs and transformers look for the real package."""

import importlib.metadata
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from transformers import PreTrainedModel
from transformers.utils import import_utils

from kvcompat.legacy import flash
from kvcompat.legacy.flash_attn import interface, rotary
from kvcompat.ops import unpadding
from kvcompat.patching import journal

VERSION = "2.6.3"

_FUNCTIONS = {name: it for name, it in vars(interface).items() if name.startswith("flash_attn_")}
# Version 1 called them "unpadded".
_FIRST_NAMES = {name.replace("varlen", "unpadded"): it for name, it in _FUNCTIONS.items() if "varlen" in name}
_PADDING = {name: getattr(unpadding, name) for name in ("index_first_axis", "pad_input", "unpad_input")}
_MODULES: dict[str, dict[str, Any]] = {
    "flash_attn": {"__version__": VERSION, **_FUNCTIONS},
    "flash_attn.flash_attn_interface": _FUNCTIONS | _FIRST_NAMES,
    "flash_attn.bert_padding": _PADDING,
    "flash_attn.layers": {},
    "flash_attn.layers.rotary": dict.fromkeys(("apply_rotary_emb", "apply_rotary_emb_func"), rotary.apply_rotary_emb),
}
_AVAILABLE = "is_flash_attn_2_available", "is_flash_attn_available"


class _StandIn(importlib.metadata.Distribution):
    """The distribution, and the finder and loader of its modules."""

    def read_text(self, filename: str) -> str | None:
        files = {"METADATA": f"Name: flash_attn\nVersion: {VERSION}\n", "top_level.txt": "flash_attn\n"}
        return files.get(filename)

    def locate_file(self, path: Any) -> Any:
        return Path(path)

    def find_spec(self, name: str, *args: Any) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name in _MODULES else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(_MODULES[module.__name__])

    def find_distributions(self, context: Any = None) -> Iterator["_StandIn"]:
        if (getattr(context, "name", None) or "flash_attn").replace("-", "_") == "flash_attn":
            yield self


def install() -> None:
    if any(isinstance(finder, _StandIn) for finder in sys.meta_path):
        return
    sys.meta_path.insert(0, finder := _StandIn())
    journal.on_undo(lambda: sys.meta_path.remove(finder))
    _forget_modules()
    journal.on_undo(_forget_modules)
    for name in _MODULES:
        importlib.import_module(name)
    _tell_modules()
    _tell_models()


def _forget_modules() -> None:
    for name in [name for name in sys.modules if name.partition(".")[0] == "flash_attn"]:
        del sys.modules[name]


def _is_available(*args: Any, **kwargs: Any) -> bool:
    return True


def _tell_modules() -> None:
    """Those that are already imported hold the check itself, and lack what they import only if it passes."""
    for name, check in vars(import_utils).items():
        if name.startswith("is_flash_attn") and hasattr(check, "cache_clear"):
            check.cache_clear()
            journal.on_undo(check.cache_clear)
    loaded = [module for name, module in sys.modules.items() if name.partition(".")[0] == "transformers"]
    for module in loaded:
        scope = vars(module)
        for name in scope.keys() & _AVAILABLE:
            journal.set(module, name, _is_available)
            for missing, value in _imported_by(module).items():
                if scope.get(missing) in (None, False):
                    journal.set(module, missing, value)
        if "_loaded_implementation" in scope:
            journal.set(module, "_loaded_implementation", None)
            journal.on_undo(lambda scope=scope: scope.update(_loaded_implementation=None))  # type: ignore[misc]
        if checks := scope.get("FLASH_ATTENTION_COMPATIBILITY_MATRIX"):
            journal.set_item(checks[2], "general_availability_check", _is_available)


def _imported_by(module: Any) -> dict[str, Any]:
    if ".modeling_" not in module.__name__ or "_loaded_implementation" in vars(module):
        return {}
    home = sys.modules.get("transformers.modeling_flash_attention_utils")
    helper = {flash.FUNCTION: getattr(home, flash.FUNCTION)} if home else {}
    # Releases that know version 3 as well hold each under a second name.
    versioned = {name.replace("_attn_", "_attn_2_"): it for name, it in _FUNCTIONS.items()}
    versioned |= {f"{name}_fa2": it for name, it in _PADDING.items()}
    return {**_FUNCTIONS, **_PADDING, **versioned, **helper, "_flash_supports_window_size": True}


def _supports_flash(model: Any) -> bool:
    return getattr(model, "_supports_flash_attn", False) or getattr(model, "_supports_flash_attn_2", False)


def _tell_models() -> None:
    """They ask for a GPU and for half precision as well."""

    def dispatching(original: Any) -> Any:
        def can_dispatch(model: Any, *args: Any, **kwargs: Any) -> bool:
            is_served = kwargs.get("flash_attn_version", 2) == 2 and _supports_flash(model)
            return is_served or original(model, *args, **kwargs)

        return can_dispatch

    def enabling(original: Any) -> Any:
        def enable(cls: Any, config: Any, *args: Any, **kwargs: Any) -> Any:
            if not _supports_flash(cls):
                return original(cls, config, *args, **kwargs)
            has_backends = hasattr(config, "_attn_implementation")
            setattr(
                config,
                *(("_attn_implementation", "flash_attention_2") if has_backends else ("_flash_attn_2_enabled", True)),
            )
            return config

        return enable

    for name, make in (
        ("_flash_attn_can_dispatch", dispatching),
        ("_flash_attn_2_can_dispatch", dispatching),
        ("_check_and_enable_flash_attn_2", enabling),
    ):
        if hasattr(PreTrainedModel, name):
            journal.wrap(PreTrainedModel, name, make)
