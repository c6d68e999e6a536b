"""Skip the survey of a model in which there is plainly nothing to find. A stock model is asked on every step."""

from functools import cache
from typing import Any

from kvcompat.bridge.detect import patches
from kvcompat.bridge.families import Family
from kvcompat.history.outline.uses import BACKENDS
from kvcompat.host.cache import DynamicCache
from kvcompat.host.modules import KEPT, backend_of
from kvcompat.legacy import backends
from kvcompat.patching import journal

#: For each family, backend and whether the model is bridged: the namespaces that such models share, and what they held
#: when nothing was found.
_cleared: dict[tuple[Family, str, bool], tuple[list[Any], list[dict[str, Any]]]] = {}


def attentions(family: Family, decoder: Any) -> list[Any] | None:
    """Those of a model that is made of the stock classes, with no hooks or overrides. Otherwise None."""
    overrides, parts = _watched(family)
    if type(decoder) is not family.decoder_class or not decoder.__dict__.keys().isdisjoint(overrides):
        return None
    if (rotary := decoder._modules.get("rotary_emb")) is not None and not _is_stock(family, rotary, overrides):
        return None
    found, classes = [], (family.layer_class, family.attention_class)
    for layer in family.layers(decoder):
        attention = family.held_attention(layer)
        if (type(layer), type(attention)) != classes:
            return None
        outer, inner = layer.__dict__, attention.__dict__
        if outer["_forward_hooks"] or outer["_forward_pre_hooks"] or "forward" in outer:
            return None
        if inner["_forward_hooks"] or inner["_forward_pre_hooks"] or not inner.keys().isdisjoint(overrides):
            return None
        if inner.get("layer_idx", 0) is None or not parts.isdisjoint(inner["_modules"]):
            return None
        found.append(attention)
    return found


@cache
def _watched(family: Family) -> tuple[frozenset[str], frozenset[str]]:
    """What undated code may put on a module, and the submodules among that: the names that the host no longer has."""
    lost = frozenset(
        name
        for role in ("decoder", "attention", "rotary")
        for backend in BACKENDS
        for name in patches.names_used(family, role, backend).lost
        if not patches.is_on_host(family, role, f".{name}")
    )
    return lost - _held(family) | {"forward", KEPT}, lost | {"rotary_emb", "maybe_rotary"}


def _held(family: Family) -> set[str]:
    return {key.partition(".")[2] for key in family.facts if ">" not in key}


def _is_stock(family: Family, rotary: Any, overrides: frozenset[str]) -> bool:
    members = rotary.__dict__
    is_hooked = members["_forward_hooks"] or members["_forward_pre_hooks"]
    added = members.keys() & overrides
    is_noted = added == {KEPT} and members[KEPT].keys() <= {"rope"}  # its settings, which no old code has seen
    return type(rotary) is family.rotary_class and not is_hooked and (is_noted or not added)


def is_cleared(family: Family, config: Any, is_bridged: bool) -> bool:
    """Whether the family's classes and functions are still those in which a survey found nothing."""
    known = _cleared.get((family, backend_of(config), is_bridged))
    try:
        return known is not None and known[0] == known[1]
    except (RuntimeError, ValueError):  # an array has taken the place of another
        return False


def clear(family: Family, config: Any, is_bridged: bool) -> None:
    registry, backend_classes = backends.registry(family), backends.subclasses(family).values()
    classes = family.decoder_class, family.layer_class, family.attention_class, family.rotary_class or DynamicCache
    owners = family.modeling, *classes, DynamicCache, *registry.values()
    namespaces = [registry, *map(vars, dict.fromkeys((*owners, *backend_classes)))]
    if not _cleared:
        journal.on_undo(_cleared.clear)
    _cleared[family, backend_of(config), is_bridged] = namespaces, list(map(dict, namespaces))
