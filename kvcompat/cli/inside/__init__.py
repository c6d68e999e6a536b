"""What runs inside each Python process of the user's program.

That may be the Python of an old environment, so this folder keeps to Python 3.8, and imports the rest of kvcompat only
to bridge. Until the program imports transformers, it does no more than wait.
"""

from __future__ import annotations

import sys

from .imports import OwnPackage, Prerequisite, Redirect, Watcher
from .settings import Setting, keep_in_children

# transformers imports these, and they may import it first. It cannot be used until they have finished.
_ENTANGLED = ("kvcompat", "accelerate", "deepspeed", "torchao", "torch.onnx")


def start() -> None:
    packages = Setting.PACKAGES.get()
    if packages and Setting.PACKAGES_FOR.get() == sys.implementation.cache_tag:
        sys.path.insert(0, packages)
        if Setting.HIDDEN.get():
            sys.modules[Setting.HIDDEN.get()] = None  # type: ignore[assignment]
    if Setting.MIGRATED.get():
        sys.meta_path.insert(0, Redirect(Setting.ORIGINAL.get(), Setting.MIGRATED.get()))

    watcher = Watcher()
    sys.meta_path[:0] = [watcher, OwnPackage(is_inert=bool(Setting.INERT.get()))]
    watcher.after("subprocess", keep_in_children)
    if Setting.FLOAT32.get():
        watcher.after("transformers", _widen, waits_for=_ENTANGLED)
    if Setting.RECORD.get():
        from .seeds import seed_on_import

        seed_on_import(watcher)
        watcher.after("transformers", _record, waits_for=_ENTANGLED)
    if Setting.BRIDGE.get():
        watcher.after("transformers", _bridge, waits_for=_ENTANGLED)
    elif Setting.FLASH.get():
        watcher.after("transformers", _emulate_flash, waits_for=_ENTANGLED)
    if Setting.RECORD.get():
        watcher.after("transformers", _record_from_outside, waits_for=_ENTANGLED)
    if Setting.FLASH.get():
        sys.meta_path.insert(0, Prerequisite("flash_attn", "transformers"))
    if Setting.EXPLAIN.get():
        from .explaining import report_at_exit, take_notes

        report_at_exit()
        watcher.after("transformers", take_notes, waits_for=_ENTANGLED)


def _widen() -> None:
    from .precision import use_float32

    use_float32()


def _record() -> None:
    from .recorder import recorder

    recorder.watch_models()


def _record_from_outside() -> None:
    from .recorder import recorder

    recorder.watch_program()


def _emulate_flash() -> None:
    from kvcompat.legacy.flash_attn.install import install

    install()


def _bridge() -> None:
    import json
    from pathlib import Path

    from kvcompat.api import install
    from kvcompat.dating.pins import find_pin
    from kvcompat.dating.register import register
    from kvcompat.patching import process

    for written_for in (None, *json.loads(Setting.WRITTEN_FOR.get() or "[]")):
        install(written_for, emulate_flash_attn=bool(Setting.FLASH.get()))
    register.change(program_pin=find_pin(map(Path, json.loads(Setting.PROJECT.get() or "[]"))))
    process.patches_all = True
