"""Old code that computes its own rotary frequencies cannot know a kind of scaling that came after it."""

from typing import Any

import torch

from kvcompat import history
from kvcompat.dating.functions import names_in
from kvcompat.dating.origin import is_users_class, users_method
from kvcompat.errors import CompatError
from kvcompat.history.releases import Release, spell
from kvcompat.host import rope
from kvcompat.host.modules import member_of


def refuse_unscaled(owner: Any, config: Any, release: Release) -> None:
    """For a module that was written for `release`. That one's own config class refused such a scaling."""
    kind = (rope.rope_scaling(config) or {}).get("type")
    if kind not in history.LATER_SCALINGS or release >= history.ROPE_FUNCTIONS:
        return
    culprit = next((module for module in owner.modules() if _is_unscaled(module, kind)), None)
    if culprit is not None:
        raise CompatError(
            f"This model was trained with {kind!r} RoPE scaling, but {type(culprit).__name__} computes unscaled "
            f"frequencies of its own. transformers {spell(release)}, which the code was written for, refused such a "
            "config. Build the rotary embedding with config=config, or use a model without that scaling."
        )


def _is_unscaled(module: Any, kind: str) -> bool:
    if (
        member_of(module, "config") is not None
        and not is_users_class(type(module))
        and "Rotary" in type(module).__name__
    ):
        return False
    frequencies = member_of(module, "inv_freq")
    if frequencies is None and "Rotary" in type(module).__name__ and not is_users_class(type(module)):
        return member_of(module, "cos_cached") is None
    if isinstance(frequencies, torch.Tensor) and not frequencies.is_meta and len(frequencies) > 2:
        steps = frequencies.float().log().diff()  # each is a fixed fraction of the one before
        return bool(frequencies[0] == 1) and torch.allclose(steps, steps[:1], rtol=2e-2)
    forward = users_method(module, "forward")
    names = names_in(forward) if forward else set()
    return ({"cos", "sin", "arange"} <= names or "polar" in names) and not names & {kind, "rope_scaling", "inv_freq"}
