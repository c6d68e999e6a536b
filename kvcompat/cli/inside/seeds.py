"""Giving both runs the same random numbers. A seed that the program sets comes later, and so wins."""

from __future__ import annotations

import functools
import os
import sys
import zlib
from typing import Any

from .imports import Watcher

SEED = 0


def seed_on_import(watcher: Watcher) -> None:
    watcher.after("random", _seed_python)
    watcher.after("numpy.random", lambda: sys.modules["numpy.random"].seed(SEED))
    watcher.after("torch", lambda: sys.modules["torch"].manual_seed(SEED))


def _seed_python() -> None:
    seed = functools.partial(sys.modules["random"].seed, SEED)
    seed()
    if hasattr(os, "register_at_fork"):  # `random` seeds each forked child from the system
        os.register_at_fork(after_in_child=seed)


def generator_state() -> int:
    """A checksum that changes whenever torch draws a random number."""
    torch = sys.modules["torch"]
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else [])]
    return zlib.crc32(b"".join(state.numpy().tobytes() for state in states))


def load_without_drawing(model_class: Any) -> None:
    """Old releases draw weights that they then overwrite, and so leave the generator elsewhere than new ones do."""
    torch, original = sys.modules["torch"], model_class.from_pretrained.__func__

    @functools.wraps(original)
    def from_pretrained(*args: Any, **kwargs: Any) -> Any:
        with torch.random.fork_rng(devices=[]):
            return original(*args, **kwargs)

    model_class.from_pretrained = classmethod(from_pretrained)
