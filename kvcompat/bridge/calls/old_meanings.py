"""What a stock model did for an old caller with masks and positions, where the host does something else."""

from typing import Any

import torch

from kvcompat import history
from kvcompat.bridge import state
from kvcompat.bridge.calls.padding import new_tokens
from kvcompat.bridge.families import Family, families_behind
from kvcompat.caches.forms import reported_length, stored_length
from kvcompat.dating.dates import Date
from kvcompat.dating.origin import users_function
from kvcompat.errors import CompatError
from kvcompat.history import defaults
from kvcompat.history.defaults import default
from kvcompat.history.releases import Release
from kvcompat.host import capabilities
from kvcompat.host.cache import given_cache
from kvcompat.host.modules import backend_of
from kvcompat.host.version import RELEASE, VERSION
from kvcompat.ops import masks

_PACKS = "masks.packs_sequences"
_COUNTS_QUERY = "masks.window_counts_query"
_HEAD_MASKS = "head_mask", "decoder_head_mask", "cross_attn_head_mask"


def mask_for(family: Family, decoder: Any, arguments: dict[str, Any], caller: Date) -> torch.Tensor | None:
    """The mask that says to the host what this call said to its release, or None if the given one does."""
    mask, positions = arguments.get("attention_mask"), arguments.get("position_ids")
    if mask is None:
        is_sequence = getattr(positions, "ndim", 0) == 2 and positions.shape[1] > 1  # type: ignore[union-attr]
        return _unpacked(decoder, arguments, caller) if is_sequence and default(_PACKS, RELEASE) else None
    if getattr(mask, "ndim", 0) != 4 or not _took_ones(family, caller) or "inverts_4d_mask" in family.facts:
        return None
    if RELEASE == history.SQUARE_MASK and family.milestones.cache_position <= RELEASE:
        raise CompatError(f"{family.prefix} of transformers {VERSION} ignores a 4-D mask. Use another release.")
    if RELEASE < history.ADDITIVE_4D_MASK:
        return None
    if mask.dtype != torch.bool and not mask.max() > 0:  # it is additive already
        return None
    return masks.additive(mask == 0, decoder.dtype)


def _took_ones(family: Family, caller: Date) -> bool:
    """A family did while it used the shared mask builder, and those that first left that did for a while longer."""
    facts = family.past.at(caller.first)
    return caller.may_be_before(history.ADDITIVE_4D_MASK) or "inverts_4d_mask" in facts


def _unpacked(decoder: Any, arguments: dict[str, Any], caller: Date) -> torch.Tensor | None:
    """With no mask, the host takes a gap in the positions for the start of another sequence."""
    positions = arguments["position_ids"]
    is_flash = "flash" in backend_of(decoder.config) and not caller.is_before(history.FLASH_PACKS)
    if is_flash or default(_PACKS, caller.first) or reported_length(given_cache(arguments)):
        return None
    if (positions.diff() == 1).all():
        return None
    caller.default(_PACKS, "whether a gap in position_ids begins another sequence")
    return positions.new_ones(new_tokens(arguments).shape[:2], dtype=torch.long)


def window_for(family: Family, decoder: Any, arguments: dict[str, Any], caller: Date) -> dict[str, int]:
    """The setting under which the host's mask is as wide as that release's was."""
    window = vars(decoder.config).get("sliding_window")
    if not isinstance(window, int) or "flash" in backend_of(decoder.config) or family.ever("slides") is None:
        return {}
    if (length := length_of_call(arguments)) <= window:
        return {}

    def width(release: Release) -> int:
        facts = family.past.at(release)
        if release < family.past.first or family.slid_in_layers(release):
            return window
        is_wider = release in history.WIDER_WINDOW or (
            "inverts_4d_mask" in facts and not default(_COUNTS_QUERY, release)
        )
        is_lost = backend_of(decoder.config) == "sdpa" and "sdpa" in facts and release < history.WINDOW_UNDER_SDPA
        return window + is_wider if "slides" in facts and not is_lost else length

    changes = (
        *family.past.versions,
        *defaults.changes(_COUNTS_QUERY),
        history.WIDER_WINDOW.end,
        history.WINDOW_UNDER_SDPA,
    )
    then, now = caller.agreed_across(changes, width, "the width of a sliding window"), width(RELEASE)
    if then == length > now:
        return {"sliding_window": length + 1}
    is_hosts = then == now or "inverts_4d_mask" in family.facts  # that builder follows the caller by itself
    return {} if is_hosts else {"sliding_window": then - (now == window + 1)}


def length_of_call(arguments: dict[str, Any]) -> int:
    """The keys that its last token attends to."""
    tokens = new_tokens(arguments)
    return 0 if tokens is None else stored_length(given_cache(arguments)) + tokens.shape[1]


def head_mask_for(model: Any, arguments: dict[str, Any]) -> Any:
    """The one that a stock model would take and not use, for its decoder to pick up."""
    name = next((name for name in _HEAD_MASKS if arguments.get(name) is not None), None)
    if name is None or not capabilities.lacks_head_mask or users_function(model.forward):
        return None
    is_served = name == "head_mask" and families_behind(type(model)) and not model.config.is_encoder_decoder
    if not is_served and state.date_for(model).is_before(history.NO_HEAD_MASK):
        raise CompatError(
            f"{type(model).__name__} of transformers {VERSION} ignores {name}, and kvcompat restores it only for "
            "decoder-only models. Zero those heads in a hook on the output projection, or run it on its own release."
        )
    return arguments[name] if is_served else None
