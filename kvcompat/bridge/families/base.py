"""What the bridge needs to know about a decoder family, beyond its history."""

from functools import cached_property
from typing import Any

import torch

from kvcompat import history
from kvcompat.bridge.detect.usage import Usage
from kvcompat.bridge.families import host_attention
from kvcompat.bridge.families.kernels import Kernel, kernel_for
from kvcompat.caches.pairs import Slot
from kvcompat.dating.dates import Date
from kvcompat.dating.origin import users_function
from kvcompat.eviction.architecture import Alibi
from kvcompat.history.families import first_returning_cache
from kvcompat.history.releases import OLDEST, Release
from kvcompat.host.attention import uses_registry
from kvcompat.host.cache import CACHE_KEYWORDS, find_keyword
from kvcompat.host.structure import Structure
from kvcompat.host.version import RELEASE
from kvcompat.legacy import attention, lost
from kvcompat.legacy.rotary import RotaryEmbedding
from kvcompat.ops import masks
from kvcompat.ops.rotary import head_dim


class Family(Structure):
    """A standard family. A subclass overrides what differed while its attention took tuples."""

    applies_causality = False  # whether tuple attention hid the future itself, and got a mask of padding alone
    pad_position = 1
    positions_follow_mask = False
    repeats_stored_heads = False  # whether stock attention may store a key head once for each query head
    plain_release: Release = history.FLAT_TABLES  # whose conventions to follow where no function says
    #: Whether a subclass sees to its positions, and to any arguments that only it takes.
    is_described = False
    #: Whether its slots are known to be [batch, heads, tokens, size], with the sizes in its config.
    has_known_layout = False
    #: Whether `heads`, `scale` and `results` are all that its attention does, around the rotation and the softmax.
    has_known_projections = False
    #: The first release whose callers got slots in the usual layout. `packed` gives the earlier one.
    unpacked_since: Release = OLDEST

    def __init__(self, name: str) -> None:
        super().__init__(name)
        oldest = self.past.conventions_at(OLDEST)
        self.past_keyword = find_keyword(oldest["attention()"].split(",")) or ""
        self.hidden_by_keyword = "hidden_by_keyword" in oldest
        self.present_comes_second = oldest.get("present") == "1"  # (output, present, weights)
        #: How many results follow the output, the weights and the cache, such as a router's logits.
        self.extra_results = max(int(self.facts["results"]) - 2 - (self.facts.get("present") == "2"), 0)
        #: What the host's layer expects after attention's output, when there are neither weights nor a cache.
        self.blank_results = (None,) * (1 + (self.facts.get("present") == "2"))
        #: Read now, since old code may replace it.
        self.host_attention = None if users_function(it := self.attention_class.forward) else it
        self.uses_registry = self.host_attention is not None and uses_registry(self.host_attention)
        self.attention_parameters = self.host_parameters("attention")

    @cached_property
    def rotary(self) -> type[RotaryEmbedding] | None:
        """What its rotary class was like while it gave tables, if it ever did."""
        had_tables = any(it.get("rotary()") == "x,seq_len" for it in self.past.versions.values())
        return RotaryEmbedding if self.has_rotary and had_tables else None

    @cached_property
    def keywords(self) -> tuple[str, ...]:
        """What tuple attention was given, besides the hidden states and its slot."""
        passed = self.past.conventions_at(self.plain_release)["passed"].split(",")
        return tuple(name for name in passed if name not in ("hidden_states", *CACHE_KEYWORDS))

    @cached_property
    def has_fused_forward(self) -> bool:
        """Whether `forward` can attend with another kernel than the eager one."""
        return "attention>eager_attention_forward" in self.facts

    def is_plain(self, config: Any) -> bool:
        if self.is_described:
            return not self.host_packs
        counts_positions = self.rotary_class is not None and "position_ids" in self.decoder_keywords
        sizes_tables = "decoder.rotary_emb" in self.facts and self.host_indexes_tables  # by the cache's length
        return counts_positions and not sizes_tables and not self.special_parameters and super().is_plain(config)

    @cached_property
    def shares_cache(self) -> bool:
        """Whether more than attention may use it."""
        return "unusual" in self.facts and not self.is_described

    @property
    def host_packs(self) -> bool:
        return self.unpacked_since > RELEASE

    def tuples_end(self, caller: Date) -> Release:
        """The first release in which the model returned a Cache. To code that is older than the family, Llama's."""
        change = self.milestones.returns_cache
        return change if caller.is_before(min(change, self.past.first)) else first_returning_cache(self.name)

    def forward(self, module: Any, hidden_states: torch.Tensor, **given: Any) -> tuple[Any, ...]:
        """The stock attention of old releases, for old code that calls it and for layers that old code left alone."""
        return host_attention.with_slot(self, module, hidden_states, given)

    def kernel(self, module: Any, backend: str) -> Kernel | None:
        """What old attention attended with. None stands for the host's eager function."""
        return kernel_for(self.modeling, module, backend)

    def angles_without_module(
        self, module: Any, hidden: torch.Tensor, positions: torch.Tensor, from_host: dict[str, Any]
    ) -> Any:
        """The `position_embeddings` for attention that has no rotary module of its own."""
        return from_host.get("position_embeddings")

    def renews_attention(self, release: Release) -> bool:
        """Whether the host's attention computes what that release's did, given the same arguments."""
        return release >= self.milestones.no_present  # until then it had its own rotary module, and cut its mask

    def counts_by_mask(self, date: Date) -> bool:
        """Whether a bare `forward` of that date skipped padding in its positions, as the host's does not."""
        return False

    def counts_stored(self, release: Release) -> bool:
        """Whether `cache_position` followed the stored tokens under `generate` too."""
        return False

    def with_bias(self, mask: Any, arguments: dict[str, Any], config: Any) -> Any:
        """A Cache mask, with whatever else the model added to the scores through it."""
        return mask

    def in_form(self, mask: torch.Tensor, release: Release, config: Any) -> torch.Tensor:
        """An additive mask, as that release's attention expects it."""
        return mask != 0 if self.takes_boolean_mask(release) else mask

    def additive(self, mask: torch.Tensor, dtype: torch.dtype, release: Release, config: Any) -> torch.Tensor:
        """The reverse of `in_form`. Any other boolean mask is sdpa's, which is True where a key is visible."""
        if mask.dtype != torch.bool:
            return mask
        return masks.additive(mask if self.takes_boolean_mask(release) else ~mask, dtype)

    def takes_boolean_mask(self, release: Release) -> bool:
        return False

    def decoder_of(self, model: Any) -> Any:
        """The one in a head."""
        return next((part for part in model.modules() if isinstance(part, self.decoder_class)), model)

    def attributes(self) -> dict[str, Any]:
        """What the attention class has lost."""
        found: dict[str, Any] = lost.attributes(self, "attention")
        if self.ever("attention>._shape"):
            found["_shape"] = attention.shape_heads
        if self.rotary and self.ever("attention.rotary_emb") is not None:
            found["_init_rope"] = attention.init_rope()
        return found

    @property
    def converters_end(self) -> Release:
        """The first release whose decoder no longer converted between tuples and a Cache."""
        return self.milestones.returns_cache

    def other_attributes(self) -> dict[type, dict[str, Any]]:
        """What its other classes have lost."""
        return {self.layer_class: lost.attributes(self, "layer"), self.decoder_class: lost.attributes(self, "decoder")}

    @property
    def methods_changed(self) -> Release:
        """The first release that needs none of `old_methods`."""
        return self.milestones.takes_cache

    def old_methods(self) -> dict[str, Any]:
        """Methods that the attention class still has, but that tuple attention calls differently."""
        return {}

    def names(self) -> dict[str, Any]:
        """What the modeling module has lost."""
        had = {"_make_causal_mask": masks.make_causal_mask, "_expand_mask": masks.expand_mask}
        return {name: it for name, it in had.items() if self.is_described or name not in vars(self.modeling)}

    def config_attributes(self) -> dict[str, str]:
        """Attributes that the config has lost, and their keys in `rope_parameters`."""
        return {}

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

    def results(self, module: Any, merged: torch.Tensor, given: dict[str, Any]) -> tuple[Any, ...]:
        """What the host's attention returns for these heads' outputs, with neither weights nor a cache."""
        return self.project_back(module, merged), *self.blank_results

    def alibi(self, decoder: Any) -> Alibi | None:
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
        factors = None if head_mask is None else head_mask.to(hidden).view(1, -1, 1, 1)
        return {"head_mask": factors, "layer_head_mask": head_mask}

    def to_attention(self, slot: Slot, release: Release) -> Slot:
        """Between the usual layout and the one that attention saw."""
        return self.packed(slot) if slot is not None and release < self.unpacked_since else slot

    def from_attention(self, slot: Slot, batch: int, release: Release) -> Slot:
        return self.unpacked(slot, batch) if release < self.unpacked_since and self.is_packed(slot) else slot

    def is_packed(self, slot: Slot) -> bool:
        return False

    def packed(self, slot: Slot) -> Slot:
        return slot

    def unpacked(self, slot: Slot, batch: int) -> Slot:
        return slot

    def nested(self, results: tuple[Any, ...], release: Release) -> tuple[Any, ...]:
        """Attention's results, as that release grouped them."""
        return results
