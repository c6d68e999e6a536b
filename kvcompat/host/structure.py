"""How the host builds each family that the bridge knows: its classes, and what they take and call."""

import importlib
import inspect
from functools import cached_property
from importlib.util import find_spec
from typing import Any

from torch import nn

from kvcompat.dating.functions import names_in
from kvcompat.dating.origin import descendants
from kvcompat.errors import CompatError
from kvcompat.history.families import BRIDGED, Windows, first_returning_cache
from kvcompat.history.releases import NEVER
from kvcompat.host.rope import takes_seq_len
from kvcompat.host.version import VERSION, checkpoints_itself, has

# What a decoder builds its mask with, on one release or another: a method, or a name in its module.
_MASK_BUILDERS = frozenset(
    {
        "_prepare_attn_mask",
        "_prepare_decoder_attention_mask",
        "_prepare_4d_causal_attention_mask",
        "_prepare_4d_causal_attention_mask_for_sdpa",
        "_update_causal_mask",
        "create_causal_mask",
        "create_sliding_window_causal_mask",
    }
)


class Structure:
    def __init__(self, name: str) -> None:
        self.name, self.history = name, BRIDGED[name]
        self.prefix, self.milestones = self.history.prefix, self.history.milestones
        self.layers_attribute, self.attention_attribute = self.history.attributes
        self.has_rotary = self.milestones.rotates_rows != NEVER
        self.modeling = importlib.import_module(f"transformers.models.{name}.modeling_{name}")
        self.decoder_class, self.layer_class, self.head_class = map(self.stock_class, self.history.suffixes)
        self.attention_class = self.stock_class("Attention")

        self.host_takes_tuples = not has(self.milestones.takes_cache)
        self.host_returns_tuples = not has(self.milestones.returns_cache)
        self.host_rotates_rows = has(self.milestones.rotates_rows)
        self.host_takes_two_results = has(self.milestones.two_results)

        # Read now, since old code may replace these forwards.
        layer, decoder = self.layer_class.forward, self.decoder_class.forward
        self.layer_keywords = frozenset(inspect.signature(layer).parameters)
        self.decoder_keywords = frozenset(inspect.signature(decoder).parameters)
        #: Among other names, those under which the host's layer passes its attention anything.
        self.passed_keywords = frozenset(names_in(inspect.unwrap(layer)))
        #: What the host's decoder's forward calls.
        self.decoder_names = frozenset(inspect.unwrap(decoder).__code__.co_names)
        self.layers_checkpoint_themselves = checkpoints_itself(layer)

    def stock_class(self, suffix: str) -> Any:
        """transformers' own class, even if old code has put another under its name."""
        home = self.modeling.__name__, self.prefix + suffix
        found = getattr(self.modeling, home[1], None)
        for cls in (found, *(() if getattr(found, "__module__", None) == home[0] else descendants(nn.Module))):
            if isinstance(cls, type) and (cls.__module__, cls.__qualname__) == home:
                return cls
        raise CompatError(f"transformers {VERSION} has no {home[1]}. Upgrade kvcompat, or use an earlier transformers.")

    @cached_property
    def mask_keywords(self) -> frozenset[str]:
        """What the host's decoder passes to its mask builder."""
        home = importlib.import_module("transformers.masking_utils")
        return frozenset(inspect.signature(home.create_causal_mask).parameters)

    @cached_property
    def host_indexes_tables(self) -> bool:
        """Whether the host's attention still asks its own rotary module for tables."""
        return not self.has_rotary or self.host_takes_tuples or takes_seq_len(self.stock_class("RotaryEmbedding"))

    @property
    def mask_builders(self) -> list[tuple[Any, str]]:
        """The owner and the name of each one that the host's decoder calls."""
        decoder, names = self.decoder_class, _MASK_BUILDERS & self.decoder_names
        if self.host_takes_tuples and "_update_causal_mask" in names:  # OPT's returned two masks then
            names = _MASK_BUILDERS.intersection(inspect.unwrap(decoder._update_causal_mask).__code__.co_names)
        return [(self.modeling if hasattr(self.modeling, name) else decoder, name) for name in sorted(names)]

    def layers(self, decoder: Any) -> list[Any]:
        return list(getattr(decoder, self.layers_attribute))

    def window(self, config: Any, index: int) -> int | None:
        slides = self.history.windows is Windows.ALL
        if self.history.windows is Windows.BY_LAYER:
            kinds = getattr(config, "layer_types", None)
            slides = kinds[index] == "sliding_attention" if kinds else config.use_sliding_window
        return config.sliding_window if slides else None


STRUCTURES = [Structure(name) for name in BRIDGED if find_spec(f"transformers.models.{name}")]


def structure_of(module: Any) -> Structure | None:
    """If this module is a decoder."""
    return next((it for it in STRUCTURES if isinstance(module, it.decoder_class)), None)


def returns_cache(family: str) -> bool:
    """Whether a stock family outside the bridge returns a Cache when it is given none."""
    return has(first_returning_cache(family))
