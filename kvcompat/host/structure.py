"""How the host builds a decoder family: its classes, and what they take and call."""

import inspect
import re
import sys
from functools import cache, cached_property
from importlib import import_module
from typing import Any

from torch import nn

from kvcompat.dating.origin import descendants
from kvcompat.errors import CompatError
from kvcompat.history import CACHE_KEYWORDS
from kvcompat.history.families import Facts, Past, first_returning_cache
from kvcompat.history.outline import facts as outline
from kvcompat.history.releases import Release
from kvcompat.host.rope import takes_seq_len
from kvcompat.host.version import RELEASE, VERSION, checkpoints_itself, has

_MODELING = re.compile(r"transformers\.models\.(\w+)\.modeling_\1")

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
_USUAL_PARAMETERS = {
    *CACHE_KEYWORDS,
    *("hidden_states", "attention_mask", "position_ids", "position_embeddings", "cache_position", "padding_mask"),
    *("use_cache", "output_attentions", "head_mask", "layer_head_mask"),
    *("key_value_states", "encoder_hidden_states", "encoder_attention_mask"),
}
_SLIDING = "sliding_attention"


@cache
def family_in(module_name: str) -> str | None:
    """The family that a module of the host's defines, if that has a decoder."""
    match = _MODELING.fullmatch(module_name)
    return match[1] if match and _facts_of(module_name) else None


@cache
def _facts_of(module_name: str) -> Facts:
    """They are read from the source, since old code may have replaced anything in the module."""
    text = inspect.getsource(import_module(module_name))
    return outline.read(text) if "inputs_embeds" in text and "use_cache" in text else {}


class Structure:
    def __init__(self, name: str) -> None:
        self.name, self.modeling = name, import_module(f"transformers.models.{name}.modeling_{name}")
        facts = self.facts = _facts_of(self.modeling.__name__)
        self.past = Past(name, {RELEASE: facts})
        self.milestones = self.past.milestones
        self.decoder_class, self.layer_class, self.attention_class, self.rotary_class, self.head_class = (
            self.stock_class(facts.get(role)) for role in outline.ROLES
        )
        self.prefix = re.sub("(Text)?(Model|Decoder)$", "", facts["decoder"])
        self.layers_attribute, self.attention_path = facts["layers"], tuple(facts["path"].split("."))

        self.host_takes_tuples = "takes_cache" not in facts
        self.host_returns_tuples = "returns_cache" not in facts
        self.host_rotates_rows = has(self.milestones.rotates_rows)
        self.layer_keywords, self.decoder_keywords = (
            frozenset(self.host_parameters(it)) for it in ("layer", "decoder")
        )
        #: Those under which the host's layer passes its attention anything.
        self.passed_keywords = frozenset(facts["passed"].split(","))
        #: What only this family's attention takes.
        self.special_parameters = tuple(it for it in self.host_parameters("attention") if it not in _USUAL_PARAMETERS)
        #: What the host's decoder's forward calls.
        self.decoder_names = frozenset(inspect.unwrap(self.decoder_class.forward).__code__.co_names)
        self.layers_checkpoint_themselves = checkpoints_itself(self.layer_class.forward)

    def stock_class(self, name: str | None) -> Any:
        """transformers' own class, even if old code has put another under its name."""
        if name is None:
            return None
        home, found = (self.modeling.__name__, name), getattr(self.modeling, name, None)
        for cls in (found, *(() if getattr(found, "__module__", None) == home[0] else descendants(nn.Module))):
            if isinstance(cls, type) and (cls.__module__, cls.__qualname__) == home:
                return cls
        raise CompatError(f"transformers {VERSION} has no {name}. Upgrade kvcompat, or use an earlier transformers.")

    def host_parameters(self, role: str) -> list[str]:
        return self.facts.get(f"{role}()", "").split(",")

    def ever(self, key: str) -> str | None:
        """The last value that a fact had, in any release."""
        return next((facts[key] for facts in reversed(self.past.versions.values()) if key in facts), None)

    @cached_property
    def backend_names(self) -> dict[str, str]:
        """The names that attention's subclass for each backend has, or had."""
        return {backend: name for backend in outline.BACKENDS if (name := self.ever(f"class:{backend}"))}

    @cached_property
    def mask_keywords(self) -> frozenset[str]:
        """What the host's decoder passes to its mask builder."""
        return frozenset(inspect.signature(import_module("transformers.masking_utils").create_causal_mask).parameters)

    @cached_property
    def has_rotary(self) -> bool:
        """Whether one rotary module serves all layers, and needs no more than positions or a length."""
        taken = self.host_parameters("rotary")[1:]
        is_single = not any(re.match(r"decoder\.(\w+_rotary|rotary_emb\w)", key) for key in self.facts)
        return is_single and bool(taken) and {*taken} <= {"position_ids", "seq_len"}

    @cached_property
    def host_indexes_tables(self) -> bool:
        """Whether the host's attention still asks its own rotary module for tables."""
        return self.rotary_class is None or self.host_takes_tuples or takes_seq_len(self.rotary_class)

    @property
    def mask_builders(self) -> list[tuple[Any, str]]:
        """The owner and the name of each one that the host's decoder calls."""
        decoder, names = self.decoder_class, _MASK_BUILDERS & self.decoder_names
        if self.host_takes_tuples and "_update_causal_mask" in names:  # OPT's returned two masks then
            names = _MASK_BUILDERS.intersection(inspect.unwrap(decoder._update_causal_mask).__code__.co_names)
        return [(self.modeling if hasattr(self.modeling, name) else decoder, name) for name in sorted(names)]

    def layers(self, decoder: Any) -> list[Any]:
        """Without the wrapper that `torch.compile` puts around a module."""
        return [layer._modules.get("_orig_mod", layer) for layer in getattr(decoder, self.layers_attribute)]

    def held_attention(self, layer: Any) -> Any:
        """What a layer holds where the stock one has its attention, or None."""
        for name in self.attention_path:
            layer = None if layer is None else layer._modules.get(name)
        return layer

    def window(self, config: Any, index: int) -> int | None:
        kinds = getattr(config, "layer_types", None) if self._reads_kinds else None
        if kinds:
            return config.sliding_window if kinds[index % len(kinds)] == _SLIDING else None
        slides = self._slides and getattr(config, "use_sliding_window", True)
        return getattr(config, "sliding_window", None) if slides else None

    @cached_property
    def _slides(self) -> bool:
        return self.ever("slides") is not None

    @cached_property
    def _reads_kinds(self) -> bool:
        return not self.decoder_names.isdisjoint(("layer_types", "attention_type", "layer_type"))

    def slid_in_layers(self, release: Release) -> bool:
        """Whether each layer added its own window to a mask that had none."""
        return "layer>.is_sliding" in self.past.at(release)

    def is_plain(self, config: Any) -> bool:
        """Whether attention alone uses the cache, and a mask says no more than order, padding and a window."""
        settings = vars(config)
        return (
            "unusual" not in self.facts
            and {*(getattr(config, "layer_types", None) or ())} <= {"full_attention", _SLIDING}
            and not (settings.get("use_bidirectional_attention") or settings.get("is_encoder_decoder"))
            and settings.get("is_causal") is not False
        )


@cache
def structure_named(family: str) -> Structure:
    return Structure(family)


@cache
def family_of_class(cls: type) -> str | None:
    """If it is a decoder's."""
    for base in cls.__mro__:
        home = base.__module__
        if home in sys.modules and (name := family_in(home)) and base.__qualname__ == _facts_of(home)["decoder"]:
            return name
    return None


def structure_of(module: Any) -> Structure | None:
    """If this module is a decoder."""
    name = family_of_class(module.__class__)
    return structure_named(name) if name else None


@cache
def takes_masks_by_kind(cls: Any) -> bool:
    """Whether a model around a family's decoder builds a mask for each kind of layer, unless it is given them."""
    names = {*inspect.unwrap(cls.forward).__code__.co_names} if family_in(cls.__module__) else set()
    return "dict" in names and any(name.startswith("create_") and "mask" in name for name in names)


def returns_cache(family: str) -> bool:
    """Whether a stock family returns a Cache when it is given none."""
    return has(first_returning_cache(family))
