"""Skip the survey of a model in which there is plainly nothing to find. A stock model is asked on every step."""

from typing import Any

from kvcompat.bridge.families import Family
from kvcompat.host.cache import DynamicCache
from kvcompat.host.modules import KEPT, backend_of
from kvcompat.legacy import backends
from kvcompat.patching import journal

#: All that a survey looks for on a single module.
_OVERRIDES = "forward", "_attn", "_update_causal_mask", "_prepare_decoder_attention_mask", KEPT

#: For each family, backend and whether the model is bridged: the namespaces that such models share, and what they held
#: when nothing was found.
_cleared: dict[tuple[Family, str, bool], tuple[list[Any], list[dict[str, Any]]]] = {}


def attentions(family: Family, decoder: Any) -> list[Any] | None:
    """Those of a model that is made of the stock classes, with no hooks or overrides. Otherwise None."""
    if type(decoder) is not family.decoder_class or not decoder.__dict__.keys().isdisjoint(_OVERRIDES):
        return None
    found, name, classes = [], family.attention_attribute, (family.layer_class, family.attention_class)
    for layer in family.layers(decoder):
        attention = layer._modules.get(name)
        if (type(layer), type(attention)) != classes:
            return None
        outer, inner = layer.__dict__, attention.__dict__
        if outer["_forward_hooks"] or outer["_forward_pre_hooks"] or "forward" in outer:
            return None
        if inner["_forward_hooks"] or inner["_forward_pre_hooks"] or not inner.keys().isdisjoint(_OVERRIDES):
            return None
        if inner.get("layer_idx") is None or "rotary_emb" in inner["_modules"] or "maybe_rotary" in inner["_modules"]:
            return None
        found.append(attention)
    return found


def is_cleared(family: Family, config: Any, is_bridged: bool) -> bool:
    """Whether the family's classes and functions are still those in which a survey found nothing."""
    known = _cleared.get((family, backend_of(config), is_bridged))
    try:
        return known is not None and known[0] == known[1]
    except (RuntimeError, ValueError):  # an array has taken the place of another
        return False


def clear(family: Family, config: Any, is_bridged: bool) -> None:
    registry = vars(family.modeling).get(backends.registry_name(family.prefix), {})
    backend_classes = *backends.subclasses(family.modeling, family.prefix).values(), *registry.values()
    owners = family.modeling, family.decoder_class, family.layer_class, family.attention_class, DynamicCache
    namespaces = [registry, *map(vars, dict.fromkeys((*owners, *backend_classes)))]
    if not _cleared:
        journal.on_undo(_cleared.clear)
    _cleared[family, backend_of(config), is_bridged] = namespaces, list(map(dict, namespaces))
