"""Which release is installed."""

import warnings
from functools import cache
from typing import Any

import torch
import transformers

from kvcompat.dating.register import register
from kvcompat.errors import CompatError, CompatWarning
from kvcompat.history.releases import NEWEST, OLDEST, Period, Release, parse, spell

VERSION: str = transformers.__version__
RELEASE = parse(VERSION)
register.change(host=RELEASE)


def has(change: Release | Period) -> bool:
    """Whether the host is as this entry of `history` says."""
    return RELEASE in change if isinstance(change, Period) else change <= RELEASE


def checkpoints_itself(forward: Any) -> bool:
    """Whether this is the wrapper in which later layers checkpoint. It does so only as their outermost forward."""
    return "is_outermost" in getattr(getattr(forward, "__code__", None), "co_varnames", ())


@cache
def check_supported() -> None:
    """Refuse what is too old, and warn, once, of what is too new."""
    if RELEASE < OLDEST:
        raise CompatError(f"kvcompat needs transformers {spell(OLDEST)} or later, but {VERSION} is installed.")
    if not hasattr(torch.nn.Module, "_wrapped_call_impl"):
        raise CompatError(f"The bridge needs torch 2.1 or later, but {torch.__version__} is installed.")
    if RELEASE > NEWEST:
        warnings.warn(
            f"transformers {VERSION} is newer than {spell(NEWEST)}, the newest release that kvcompat was tested on. "
            "kvcompat probes it and goes on; upgrade kvcompat if it reports something that it cannot translate.",
            CompatWarning,
            stacklevel=2,
        )
