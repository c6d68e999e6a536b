"""What the bridge needs to know about a model family."""

from collections.abc import Callable
from typing import Any

import torch

from kvcompat import history
from kvcompat.bridge.detect.usage import Usage
from kvcompat.history.families import attention_cache_keyword
from kvcompat.history.releases import OLDEST, Release
from kvcompat.host.structure import Structure
from kvcompat.legacy import attention
from kvcompat.legacy.rotary import RotaryEmbedding
from kvcompat.ops import masks
from kvcompat.ops.rotary import head_dim


class Family(Structure):
    """The defaults are Llama's. A family overrides what differs, and `forward`."""

    name: str  # its folder in transformers.models

    # The parameters that follow the hidden states, in order. `conventions` drops those that a release did not have.
    attention_order = "attention_mask position_ids PAST output_attentions use_cache cache_position position_embeddings"
    later_attention_order = "position_embeddings attention_mask PAST cache_position"  # once it returned no cache
    layer_order = attention_order
    decoder_order = (
        "input_ids attention_mask position_ids PAST inputs_embeds use_cache output_attentions output_hidden_states "
        "return_dict cache_position"
    )
    head_order = decoder_order.replace("use_cache", "labels use_cache")

    # How tuple attention was called.
    keywords: tuple[str, ...] = ("attention_mask", "position_ids", "output_attentions", "use_cache")
    hidden_by_keyword = True
    present_comes_second = False  # (output, present, weights), not (output, weights, present)
    applies_causality = False
    pad_position = 1
    positions_follow_mask = False
    always_had_layer_index = False
    repeats_stored_heads = False  # whether stock attention may store a key head once for each query head
    float_logits = False
    drops_head_mask = False  # whether the host's head fails to pass it on
    keeps_old_signature = False  # whether attention still names `use_cache` once it has stopped returning a cache
    layer_always_returns_weights = False  # or None in their place
    renamed_cache_with_class = False  # whether `layer_past` became `past_key_value` as it became a Cache
    first_with_positions: Release = OLDEST
    has_fused_forward = False  # whether `forward` takes `fused`
    plain_release: Release = history.FLAT_TABLES  # whose conventions to follow where no function says
    rotary: type[RotaryEmbedding] | None = RotaryEmbedding

    #: The stock attention of old releases, for old code that calls it and for layers that old code left alone.
    forward: Callable[..., tuple[Any, ...]]

    def __init__(self) -> None:
        super().__init__(self.name)
        #: What the host's layer expects after attention's output, when there are neither weights nor a cache.
        self.blank_results = (None,) if self.host_takes_two_results else (None, None)
        self.past_keyword = attention_cache_keyword(self.name, OLDEST)

    def keywords_in(self, release: Release) -> tuple[str, ...]:
        return self.keywords

    def renews_attention(self, release: Release) -> bool:
        """Whether the host's attention computes what that release's did, given the same arguments."""
        return release >= self.milestones.takes_cache

    def counts_stored(self, release: Release) -> bool:
        """Whether `cache_position` followed the stored tokens under `generate` too."""
        return False

    def with_bias(self, mask: Any, arguments: dict[str, Any], config: Any) -> Any:
        """A Cache mask, with whatever else the model added to the scores through it."""
        return mask

    def in_form(self, mask: torch.Tensor, release: Release) -> torch.Tensor:
        """An additive mask, as that release's attention expects it."""
        return mask != 0 if self.takes_boolean_mask(release) else mask

    def takes_boolean_mask(self, release: Release) -> bool:
        return False

    def decoder_of(self, model: Any) -> Any:
        return model.base_model

    def attributes(self) -> dict[str, Any]:
        """What the attention class has lost."""
        return {name: attention.from_config(it) for name, it in self.history.attention.in_config.items()}

    @property
    def converters_end(self) -> Release:
        """The first release whose decoder no longer converted between tuples and a Cache."""
        return self.milestones.returns_cache

    def other_attributes(self) -> dict[type, dict[str, Any]]:
        """What its other classes have lost."""
        return {}

    def old_methods(self) -> dict[str, Any]:
        """Methods that the attention class still has, but that tuple attention calls differently."""
        return {}

    def names(self) -> dict[str, Any]:
        """What the modeling module has lost."""
        return {"_make_causal_mask": masks.make_causal_mask, "_expand_mask": masks.expand_mask}

    def config_attributes(self) -> dict[str, str]:
        """Attributes that the config has lost, and their keys in `rope_parameters`."""
        return {"rope_theta": "rope_theta"} if self.rotary else {}

    def attention_arguments(self, config: Any, index: int | None) -> dict[str, Any]:
        """What a tuple layer built its attention with."""
        return {"config": config}

    def adapt_constructor(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """Turn the arguments of an old attention constructor into the host's."""
        return args, kwargs

    def install(self) -> None:
        """Any other process-wide change."""

    def guess_release(self, usage: Usage) -> Release:
        """Which of the releases with tuples a function was written for, as far as that makes a difference."""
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
        return masks.columns_after(stored, like)[None]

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
