"""Layers that old code has added, dropped or moved. Old decoders ran their list, and later ones follow their config."""

from typing import Any

from kvcompat.bridge.families import Family
from kvcompat.history.releases import Release
from kvcompat.host.version import RELEASE

_OWN_KIND = "layer.attention_type", "layer.is_sliding"


def arranged(family: Family, decoder: Any, attentions: list[Any], release: Release) -> tuple[int, dict[str, Any]]:
    """How many layers that release ran, and the settings that make the host run the same."""
    config, facts, count = decoder.config, family.past.conventions_at(min(release, RELEASE)), len(attentions)
    listed, kinds = getattr(config, "num_hidden_layers", count), vars(config).get("layer_types")
    count = min(count, listed) if "slices_layers" in facts else count
    settings: dict[str, Any] = {}
    if release >= RELEASE:
        return count, settings
    if count > listed:
        settings[config.attribute_map.get("num_hidden_layers", "num_hidden_layers")] = count
    if kinds and (release < family.past.first or any(name in facts for name in _OWN_KIND) or count > len(kinds)):
        places = (vars(it).get("layer_idx") for it in attentions)
        own = [kinds[min(index if place is None else place, len(kinds) - 1)] for index, place in enumerate(places)]
        settings |= {"layer_types": own} if own != kinds[: len(own)] else {}
    return count, settings
