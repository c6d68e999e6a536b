"""Switching the bridge on and off, for the process and for one model."""

import threading
from typing import Any, TypeVar

from torch import nn

from kvcompat.bridge import dialect, links, state
from kvcompat.bridge import hooks as bridge_hooks
from kvcompat.bridge.decoder import look_at
from kvcompat.bridge.families import decoders
from kvcompat.bridge.survey import survey
from kvcompat.caches import hooks as cache_hooks
from kvcompat.errors import CompatError
from kvcompat.generation import hooks as generation_hooks
from kvcompat.generation.old import inheritance
from kvcompat.host.version import check_supported
from kvcompat.imports import hooks as import_hooks
from kvcompat.journal import journal
from kvcompat.legacy import hooks as legacy_hooks
from kvcompat.models import hooks as model_hooks
from kvcompat.models.authorship import parts_of
from kvcompat.process import process
from kvcompat.release import Release, parse

Model = TypeVar("Model", bound=nn.Module)

_lock = threading.RLock()


class Installation:
    """What `install` returns. Leaving a `with` block puts back the state from before the call."""

    def __init__(self) -> None:
        self._before = process.is_installed, process.written_for

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        was_installed, written_for = self._before
        if was_installed:
            _apply(written_for)
        else:
            uninstall()


def install(written_for: str | None = None) -> Installation:
    """Bring back transformers' old names and signatures. Call it before importing legacy code.

    A model is then bridged once one of its methods is legacy, or it is handed a tuple cache. With `written_for`, such
    as "4.33", every model is, and that release's defaults apply. A later call without it keeps the earlier one.
    """
    release = None if written_for is None else parse(written_for)
    check_supported()
    with _lock:
        installation = Installation()
        _apply(release or process.written_for)
    return installation


def _apply(written_for: Release | None) -> None:
    with _lock:
        if not process.is_installed:
            try:
                for hooks in (legacy_hooks, bridge_hooks, cache_hooks, generation_hooks, model_hooks, import_hooks):
                    hooks.apply()
            except BaseException:
                journal.undo()
                raise
        process.is_installed, process.written_for = True, written_for


def uninstall() -> None:
    """Undo `install`, and every `patch`."""
    with _lock:
        process.is_installed, process.bridges_all, process.written_for = False, False, None
        for module in list(state.touched):
            links.detach(module)
        dialect.forget()
        journal.undo()


def patch(model: Model, written_for: str | None = None) -> Model:
    """Bridge one model, in place, before or after legacy code converts it. Implies `install()`.

    `written_for`, such as "4.33", names the release that the code was written for, where its code leaves a doubt.
    """
    release = None if written_for is None else parse(written_for)
    parts, found = models_in(model), decoders(model)
    installation = install()
    try:
        for family, decoder in found:
            survey(family, decoder, release, is_requested=True)  # refuses before anything is changed
    except CompatError:
        installation.__exit__()
        raise
    for module in model.modules():
        links.refresh(module)
    for part in parts:
        inheritance.restore_for(part)
        record = state.bridge(part)
        record.written_for = release or record.written_for
    for family, decoder in found:
        look_at(family, decoder)
    return model


def unpatch(model: Model) -> Model:
    """Undo `patch`. What `install` did stays, until `uninstall`."""
    for module in model.modules():
        links.detach(module)
    return model


def models_in(model: Any) -> list[Any]:
    """The transformers models that this one is made of, itself included."""
    if not isinstance(model, nn.Module):
        raise CompatError(
            f"kvcompat works on a model, not on a {type(model).__name__}. For a pipeline, pass its .model."
        )
    found = parts_of(model)
    if not found:
        raise CompatError(f"{type(model).__name__} is not a transformers model, and holds none.")
    return found
