"""The families whose attention the codemod knows."""

from dataclasses import dataclass, field
from typing import NamedTuple


@dataclass(frozen=True)
class AttentionShape:
    """What a kind of stock attention module is given today, and what it has lost."""

    #: The parameters, besides the cache, that every release since `OLDEST_TARGET` passes to it.
    passed: frozenset[str] = frozenset({"hidden_states", "attention_mask", "position_ids"})
    #: Attributes that left the module, and their names in its config.
    in_config: dict[str, str] = field(default_factory=dict)
    #: Attributes that left it with no counterpart.
    gone: frozenset[str] = frozenset()
    #: Set where the family never renamed it.
    cache_keyword: str = ""


_FLASH_MEMBERS = frozenset({"_flash_attention_forward", "_flash_attn_uses_top_left_mask"})
LLAMA = AttentionShape(
    AttentionShape.passed | {"position_embeddings"},
    in_config={
        "num_heads": "num_attention_heads",
        **{name: name for name in ("hidden_size", "num_key_value_heads", "max_position_embeddings", "pretraining_tp")},
    },
    gone=_FLASH_MEMBERS | {"_init_rope", "_upad_input"},
)
GPT_NEOX = AttentionShape(
    LLAMA.passed,
    in_config={name: name for name in ("num_attention_heads", "hidden_size")},
    gone=frozenset({"_init_rope", "_init_bias", "_attn_projections_and_rope", "bias", "masked_bias", "norm_factor"}),
    cache_keyword="layer_past",
)
OPT = AttentionShape(gone=_FLASH_MEMBERS)


class Known(NamedTuple):
    #: None if the codemod only reports it.
    attention: AttentionShape | None
    may_slide: bool = False


#: By the name of each one's folder in `transformers.models`.
KNOWN_FAMILIES = {
    "llama": Known(LLAMA),
    **dict.fromkeys(("mistral", "mixtral", "qwen2"), Known(LLAMA, may_slide=True)),
    "gemma": Known(LLAMA, may_slide=True),  # it cannot be told by name from its successors
    "gpt_neox": Known(GPT_NEOX),
    "opt": Known(OPT),
    **dict.fromkeys(("phi3", "gpt2", "falcon"), Known(None)),
}
