"""Switching the bridge on and off, for the process and for one model."""

import threading
from dataclasses import replace
from typing import TypeVar

from torch import nn

from kvcompat.bridge import install as bridge_changes
from kvcompat.bridge import links, state
from kvcompat.bridge.decoder import look_at
from kvcompat.bridge.detect import convention
from kvcompat.bridge.detect.survey import survey
from kvcompat.bridge.families import decoders
from kvcompat.dating.callers import caller_date, home, users_caller
from kvcompat.dating.register import register
from kvcompat.dating.rules import Circumstances
from kvcompat.dating.statements import WrittenFor, release_named
from kvcompat.dating.way_out import own_release
from kvcompat.errors import CompatError
from kvcompat.generation import install as generation_changes
from kvcompat.host.version import RELEASE, check_supported
from kvcompat.legacy import inheritance
from kvcompat.legacy import install as legacy_changes
from kvcompat.legacy.flash_attn import install as flash_attn_changes
from kvcompat.legacy.imports import install as imports_changes
from kvcompat.loading import install as loading_changes
from kvcompat.loading.authorship import models_in
from kvcompat.patching import journal, process

Model = TypeVar("Model", bound=nn.Module)

_lock = threading.RLock()


class Installation:
    """What `install` returns. Leaving a `with` block puts back the state from before the call."""

    def __init__(self) -> None:
        self._before = process.is_installed, register.circumstances

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        was_installed, circumstances = self._before
        if was_installed:
            _apply(circumstances)
        else:
            uninstall()


def install(written_for: WrittenFor = None, *, emulate_flash_attn: bool = False) -> Installation:
    """Bring back transformers' old names and signatures. Call it before importing old code.

    Each module then gets the meanings of the release that it was written for. `written_for` names that release, as
    "4.33", or those of several packages, as {"llava": "4.37"}. A later call adds to what an earlier one said.

    With `emulate_flash_attn`, `import flash_attn` gives a stand-in in plain torch, until `uninstall`.
    """
    with _lock:
        known = register.circumstances if process.is_installed else Circumstances(RELEASE)
        if written_for is not None:
            speakers = known.speakers | {home(frame)} if (frame := users_caller()) else known.speakers
            known = replace(known, statements=known.statements.adding(written_for, RELEASE), speakers=speakers)
        check_supported()
        installation = Installation()
        _apply(known)
        if emulate_flash_attn:
            flash_attn_changes.install()
    return installation


def _apply(circumstances: Circumstances) -> None:
    with _lock:
        if circumstances is not register.circumstances:
            register.reset(circumstances)
        if not process.is_installed:
            try:
                journal.set(CompatError, "advise", own_release)
                imports_changes.watch()
                for changes in (legacy_changes, bridge_changes, generation_changes, loading_changes, imports_changes):
                    changes.install()
            except BaseException:
                journal.undo()
                raise
        process.is_installed = True


def uninstall() -> None:
    """Undo `install`, and every `patch`."""
    with _lock:
        process.is_installed = process.patches_all = False
        register.reset(Circumstances(RELEASE))
        for module in list(state.touched):
            links.detach(module)
        convention.forget()
        journal.undo()


def patch(model: Model, written_for: str | None = None) -> Model:
    """Bridge one model, in place, before or after legacy code converts it. Implies `install()`.

    `written_for`, such as "4.33", names the release that the model's code and its callers were written for.
    """
    release = None if written_for is None else release_named(written_for, RELEASE, "The written_for of patch")
    parts, found = models_in(model), decoders(model)
    installation = install()
    try:
        for family, decoder in found:
            caller = caller_date(release or state.written_for(decoder))
            survey(family, decoder, caller, release, is_requested=True)  # refuses before anything is changed
    except CompatError:
        installation.__exit__()
        raise
    for module in model.modules():
        links.refresh(module)
    for part in parts:
        inheritance.inherit_late(part)
        record = state.bridge(part)
        record.written_for = release or record.written_for
    for family, decoder in found:
        look_at(family, decoder, state.date_for(decoder))
    return model


def unpatch(model: Model) -> Model:
    """Undo `patch`. What `install` did stays, until `uninstall`."""
    for module in model.modules():
        links.detach(module)
    return model
