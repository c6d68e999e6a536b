"""What the bridge needs to know about a model family."""

import importlib
import inspect
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from kvcompat import history
from kvcompat.dating.functions import names_in
from kvcompat.dating.origin import descendants
from kvcompat.errors import CompatError
from kvcompat.history.families import MILESTONES, attention_cache_keyword
from kvcompat.history.releases import OLDEST, Release
from kvcompat.host.version import VERSION, checkpoints_itself, has
from kvcompat.legacy import masks
from kvcompat.legacy.rope import head_dim
from kvcompat.legacy.rotary import RotaryEmbedding
from kvcompat.legacy.rotary_classes import takes_seq_len

if TYPE_CHECKING:
    from kvcompat.bridge.usage import Usage

# What a stack of layers builds its mask with, on one release or another: a method, or a name in its module.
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


class Family:
    """The defaults are Llama's. A family overrides what differs, and `forward`."""

    name: str  # its folder in transformers.models
    prefix: str  # of its class names

    # Where things are.
    decoder_suffix, layer_suffix, head_suffix = "Model", "DecoderLayer", "ForCausalLM"
    layers_attribute, attention_attribute = "layers", "self_attn"

    # The parameters that follow the hidden states, in order. `conventions` drops those that a release did not have.
    attention_order = "attention_mask position_ids PAST output_attentions use_cache cache_position position_embeddings"
    later_attention_order = "position_embeddings attention_mask PAST cache_position"  # once it returned no cache
    layer_order = attention_order
    decoder_order = (
        "input_ids attention_mask position_ids PAST inputs_embeds use_cache output_attentions output_hidden_states "
        "return_dict cache_position"
    )
    head_order = decoder_order.replace("use_cache", "labels use_cache")

    # How tuple-era attention was called.
    keywords: tuple[str, ...] = ("attention_mask", "position_ids", "output_attentions", "use_cache")
    hidden_by_keyword = True
    present_comes_second = False  # (output, present, weights), not (output, weights, present)
    applies_causality = False
    pad_position = 1
    positions_follow_mask = False
    always_had_layer_index = False
    repeats_stored_heads = False  # whether stock attention may store a key head once for each query head
    float_logits = False
    drops_head_mask = False  # whether the installed head fails to pass it on
    has_fused_forward = False  # whether `forward` takes `fused`
    plain_release: Release = history.FLAT_TABLES  # whose conventions to follow where no function says
    rotary: type[RotaryEmbedding] | None = RotaryEmbedding

    #: The stock attention of old releases, for old code that calls it and for layers that old code left alone.
    forward: Callable[..., tuple[Any, ...]]

    def __init__(self) -> None:
        self.modeling = importlib.import_module(f"transformers.models.{self.name}.modeling_{self.name}")
        self.milestones = MILESTONES[self.name]
        self.host_speaks_tuples = not has(self.milestones.takes_cache)
        self.host_returns_tuples = not has(self.milestones.returns_cache)
        #: What the installed layer expects after attention's output, when there are neither weights nor a cache.
        self.blank_results = (None,) if has(self.milestones.two_results) else (None, None)
        self.decoder_class = self.stock_class(self.decoder_suffix)
        self.layer_class = self.stock_class(self.layer_suffix)
        self.head_class = self.stock_class(self.head_suffix)
        self.attention_class = self.stock_class("Attention")
        self.past_keyword = attention_cache_keyword(self.name, OLDEST)

        # Read now, since old code may replace these forwards.
        layer, decoder = self.layer_class.forward, self.decoder_class.forward
        self.layer_keywords = frozenset(inspect.signature(layer).parameters)
        self.decoder_keywords = frozenset(inspect.signature(decoder).parameters)
        #: Among other names, those under which the installed layer passes its attention anything.
        self.passed_keywords = frozenset(names_in(inspect.unwrap(layer)))
        #: What the installed decoder's forward calls.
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
        """What the installed decoder passes to its mask builder."""
        home = importlib.import_module("transformers.masking_utils")
        return frozenset(inspect.signature(home.create_causal_mask).parameters)

    @cached_property
    def host_indexes_tables(self) -> bool:
        """Whether the installed attention still asks its own rotary module for tables."""
        return self.rotary is None or self.host_speaks_tuples or takes_seq_len(self.stock_class("RotaryEmbedding"))

    @property
    def mask_builders(self) -> list[tuple[Any, str]]:
        """The owner and the name of each one that the installed decoder calls."""
        decoder, names = self.decoder_class, _MASK_BUILDERS & self.decoder_names
        if self.host_speaks_tuples and "_update_causal_mask" in names:  # OPT's returned two masks then
            names = _MASK_BUILDERS.intersection(inspect.unwrap(decoder._update_causal_mask).__code__.co_names)
        return [(self.modeling if hasattr(self.modeling, name) else decoder, name) for name in sorted(names)]

    def keywords_in(self, release: Release) -> tuple[str, ...]:
        return self.keywords

    def renews_attention(self, release: Release) -> bool:
        """Whether the installed attention computes what that release's did, given the same arguments."""
        return release >= self.milestones.takes_cache

    def counts_stored(self, release: Release) -> bool:
        """Whether `cache_position` followed the stored tokens under `generate` too."""
        return False

    def with_bias(self, mask: Any, arguments: dict[str, Any], config: Any) -> Any:
        """A Cache-era mask, with whatever else the model added to the scores through it."""
        return mask

    def in_form(self, mask: torch.Tensor, release: Release) -> torch.Tensor:
        """An additive mask, as that release's attention expects it."""
        return mask != 0 if self.takes_boolean_mask(release) else mask

    def takes_boolean_mask(self, release: Release) -> bool:
        return False

    def decoder_of(self, model: Any) -> Any:
        return model.base_model

    def layers(self, decoder: Any) -> list[Any]:
        return list(getattr(decoder, self.layers_attribute))

    def attributes(self) -> dict[str, Any]:
        """What the attention class has lost."""
        return {}

    def other_attributes(self) -> dict[type, dict[str, Any]]:
        """What its other classes have lost."""
        return {}

    def old_methods(self) -> dict[str, Any]:
        """Methods that the attention class still has, but that tuple-era attention calls differently."""
        return {}

    def names(self) -> dict[str, Any]:
        """What the modeling module has lost."""
        return {"_make_causal_mask": masks.make_causal_mask, "_expand_mask": masks.expand_mask}

    def config_attributes(self) -> dict[str, str]:
        """Attributes that the config has lost, and their keys in `rope_parameters`."""
        return {"rope_theta": "rope_theta"} if self.rotary else {}

    def attention_arguments(self, config: Any, index: int | None) -> dict[str, Any]:
        """What a tuple-era layer built its attention with."""
        return {"config": config}

    def adapt_constructor(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """Turn the arguments of an old attention constructor into the installed one's."""
        return args, kwargs

    def restore(self) -> None:
        """Any other process-wide change."""

    def guess_release(self, usage: "Usage") -> Release:
        """Which of the tuple-era releases a function was written for, as far as that makes a difference."""
        # Layers passed `padding_mask` in 4.34, and `**kwargs` from 4.35. GPT-NeoX's and GPT-2's did neither.
        has_later_signature = usage.takes_any_keyword and not self.applies_causality
        if usage.flat_tables or (usage.flat_tables is None and has_later_signature):
            return history.FLAT_TABLES
        return history.PADDING_MASK if has_later_signature or "padding_mask" in usage.parameters else OLDEST

    def head_counts(self, config: Any) -> tuple[int, int]:
        """Of keys, and of queries."""
        return getattr(config, "num_key_value_heads", None) or config.num_attention_heads, config.num_attention_heads

    def head_size(self, config: Any) -> int:
        return head_dim(config)

    def window(self, config: Any, index: int) -> int | None:
        return None

    def project(self, module: Any, hidden: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Queries, keys and values as [batch, tokens, heads * size], with each key head once."""
        return module.q_proj(hidden), module.k_proj(hidden), module.v_proj(hidden)

    def heads(self, module: Any, hidden: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """The same as [batch, heads, tokens, size]."""
        shape = *hidden.shape[:2], -1, module.head_dim
        return tuple([x.view(shape).transpose(1, 2) for x in self.project(module, hidden)])

    def project_back(self, module: Any, merged: torch.Tensor) -> torch.Tensor:
        return module.o_proj(merged)

    def scale(self, module: Any, index: int, size: int) -> float:
        """What this layer's scores are multiplied by."""
        return vars(module).get("scaling", size**-0.5)

    def slopes(self, config: Any) -> torch.Tensor | None:
        """ALiBi's, for each query head."""
        return None

    def default_positions(self, padding: torch.Tensor | None, stored: int, like: torch.Tensor) -> torch.Tensor:
        """Where a bare `forward` put the new tokens: after the stored ones, however many it had seen."""
        return masks.slots_after(stored, like)[None]

    def causal_mask(
        self, padding: torch.Tensor, hidden: torch.Tensor, stored: int, release: Release, window: int | None
    ) -> torch.Tensor | None:
        """The mask that attention was given, usually additive and [batch, 1, queries, keys]."""
        return masks.prepare_4d_causal_attention_mask(padding, hidden.shape[:2], hidden, stored, window)

    def extra_arguments(
        self, config: Any, padding: torch.Tensor | None, hidden: torch.Tensor, stored: int, head_mask: Any
    ) -> dict[str, Any]:
        """Values for those of `keywords` that are particular to the family. `head_mask` is this layer's row."""
        return {"head_mask": None if head_mask is None else head_mask.to(hidden).view(1, -1, 1, 1)}

    def to_attention(self, slot: Any, release: Release) -> Any:
        """Between the layout that the model's callers saw and the one that its attention saw."""
        return slot

    def from_attention(self, slot: Any, batch: int, release: Release) -> Any:
        return slot
