"""Keep old modules' buffers right when weights are loaded."""

from collections.abc import Callable
from typing import Any

from kvcompat.bridge.families import Family
from kvcompat.patching import journal

# Constants that some releases saved with the weights, and others did not.
_DERIVED_BUFFERS = ("bias", "masked_bias", "rotary_emb.inv_freq")


def install(family: Family, is_legacy: Callable[[Any], bool]) -> None:
    """Old converters reload weights strictly, so their modules and the checkpoint must agree on these buffers."""

    def reconciling(original: Any) -> Any:
        def _load_from_state_dict(layer: Any, state: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
            attention = family.held_attention(layer)
            if attention is not None and is_legacy(attention):
                expected, buffers = attention.state_dict(keep_vars=True), dict(attention.named_buffers())
                for name in _DERIVED_BUFFERS:
                    key = f"{prefix}{family.facts['path']}.{name}"
                    if name not in expected:
                        state.pop(key, None)
                    elif name in buffers:
                        state.setdefault(key, buffers[name])
            original(layer, state, prefix, *args, **kwargs)

        return _load_from_state_dict

    journal.wrap(family.layer_class, "_load_from_state_dict", reconciling)
