"""`explain`: what was found in a model, and what is translated."""

from itertools import groupby
from typing import Any

import torch

from kvcompat.api import models_in
from kvcompat.bridge import state
from kvcompat.bridge.dialect import Dialect, Kind
from kvcompat.bridge.families import Family, decoders
from kvcompat.bridge.ownership import meaning_for
from kvcompat.bridge.survey import survey
from kvcompat.caches.pairs import Meaning
from kvcompat.errors import CompatError
from kvcompat.host.version import LOADS_SAVED_DTYPE_FROM, RELEASE, VERSION
from kvcompat.process import process
from kvcompat.release import spell

_MEANINGS = {
    Meaning.VALUE: "left unchanged when passed back, so one prefix serves many continuations",
    Meaning.IN_PLACE: "updated in place when passed back",
    None: "if one is passed back twice, its mask or positions decide whether it was updated; else set written_for",
}


def explain(model: Any) -> str:
    """A printable report on a model. It changes nothing, and reports a refusal instead of raising it."""
    lines = [f"{type(model).__name__} on transformers {VERSION}"]
    try:
        outermost = models_in(model)[0]
        for family, decoder in (found := decoders(model)):
            lines += _describe(family, decoder)
        if not found:
            lines.append(f"bridged: {'yes' if state.is_bridged(outermost) else 'no; call kvcompat.patch(model)'}")
    except CompatError as error:
        lines.append(f"refused: {error}")
    return "\n  ".join(lines)


def _describe(family: Family, decoder: Any) -> list[str]:
    found, written_for = survey(family, decoder, is_requested=True), state.written_for(decoder)
    is_bridged = process.is_installed and (found.is_legacy or state.is_bridged(decoder))
    lines = [
        f"family: {family.prefix}",
        f"bridged: {'yes' if is_bridged else 'no; call kvcompat.patch(model)'}",
        f"written_for: {spell(written_for) if written_for else 'not given'}",
    ]
    for description, group in groupby(enumerate(found.dialects), lambda item: _attention(item[1], found.is_legacy)):
        first, *others = (index for index, _ in group)
        lines.append(f"layers {first}-{others[-1]}: {description}" if others else f"layer {first}: {description}")
    if is_bridged:
        lines.append("caches given: tuples, lists, stacked tensors or a Cache")
        lines.append(f"caches returned: index as pairs; {_MEANINGS[meaning_for(family, decoder, found.is_legacy)]}")
    if RELEASE >= LOADS_SAVED_DTYPE_FROM and process.written_for is None:
        caveat = "" if decoder.dtype == torch.float32 else f"; this model is {decoder.dtype}"
        lines.append(
            "dtype: from_pretrained keeps the checkpoint's, where releases before 5.0 loaded float32; "
            f"call kvcompat.install(written_for=...) before loading to get that back{caveat}"
        )
    return lines


def _attention(dialect: Dialect, is_legacy: bool) -> str:
    if dialect.kind is Kind.TUPLE:
        return (
            f"{dialect.source}, tuple dialect as of {spell(dialect.release)}; "
            "its cache slot, mask, positions and results are translated"
        )
    if is_legacy:
        return f"{dialect.source}, run as on {spell(dialect.release)}"
    return f"{dialect.source}, in step with this release; not translated"
