"""The model families that the bridge or the codemod knows, and the changes that each made in its own time."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from kvcompat import history
from kvcompat.history.releases import NEVER, OLDEST, Release


class Milestones(NamedTuple):
    """The first release in which a model family behaves as each field says. The defaults are Llama's."""

    takes_cache: Release = history.CACHE_CLASSES  # attention gets a Cache, not its own pair
    cache_position: Release = history.CACHE_POSITION  # and the slots of the new tokens
    rotates_rows: Release = (4, 38)  # its rotary module takes positions, not a length
    angles: Release = (4, 43)  # it gets position_embeddings
    no_present: Release = (4, 48)  # it no longer returns the cache, nor does the layer
    two_results: Release = (4, 48)  # the layer expects two results from it
    returns_cache: Release = (4, 48)  # the model returns a Cache when it was given none
    bare_layer: Release = (4, 54)  # the layer returns a tensor, and takes no output_attentions
    no_return_dict: Release = (4, 51)  # the model's forward no longer names it


def _late(cache: Release, rotary: Release, no_present: Release, **others: Release) -> Milestones:
    """For the families that made the first changes all at once."""
    changes = dict.fromkeys(("no_present", "two_results", "returns_cache"), no_present) | others
    return Milestones(cache, cache, rotary, rotary, **changes)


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


class Windows(Enum):
    """Which layers see only the config's `sliding_window`."""

    NONE = auto()
    ALL = auto()
    BY_LAYER = auto()


class FamilyHistory(NamedTuple):
    prefix: str  # of its class names
    attention: AttentionShape
    milestones: Milestones = Milestones()
    windows: Windows = Windows.NONE
    #: Whether the bridge translates its attention, and whether the codemod rewrites it.
    is_bridged: bool = True
    is_rewritten: bool = True
    #: How the names of its decoder, layer and head classes end.
    suffixes: tuple[str, str, str] = "Model", "DecoderLayer", "ForCausalLM"
    #: The decoder's attribute that holds the layers, and the layer's that holds the attention.
    attributes: tuple[str, str] = "layers", "self_attn"


#: By the name of each one's folder in `transformers.models`.
KNOWN_FAMILIES = {
    "llama": FamilyHistory("Llama", LLAMA),
    "mistral": FamilyHistory(
        "Mistral", LLAMA, Milestones(cache_position=(4, 42), rotates_rows=(4, 42), angles=(4, 48)), Windows.ALL
    ),
    "mixtral": FamilyHistory("Mixtral", LLAMA, windows=Windows.ALL, is_bridged=False),
    # The codemod cannot tell it by name from its successors, which have windows.
    "gemma": FamilyHistory("Gemma", LLAMA, windows=Windows.BY_LAYER, is_bridged=False),
    "qwen2": FamilyHistory(
        "Qwen2", LLAMA, Milestones(cache_position=(4, 42), rotates_rows=(4, 45), angles=(4, 45)), Windows.BY_LAYER
    ),
    "phi3": FamilyHistory(
        "Phi3",
        LLAMA,
        Milestones(cache_position=(4, 42), rotates_rows=(4, 41), angles=(4, 48)),
        Windows.ALL,
        is_rewritten=False,
    ),
    # GPT-NeoX, GPT-2 and Falcon have always taken a second result alone.
    "gpt_neox": FamilyHistory(
        "GPTNeoX",
        GPT_NEOX,
        _late((4, 45), (4, 45), (4, 49), two_results=OLDEST, bare_layer=(5, 2)),
        suffixes=("Model", "Layer", "ForCausalLM"),
        attributes=("layers", "attention"),
    ),
    "opt": FamilyHistory(
        "OPT",
        OPT,
        _late((4, 49), NEVER, (4, 54), bare_layer=(5, 4), no_return_dict=(5, 4)),
        suffixes=("Decoder", "DecoderLayer", "ForCausalLM"),
    ),
    "gpt2": FamilyHistory(
        "GPT2",
        AttentionShape(),
        _late(
            (4, 52), NEVER, (4, 52), two_results=OLDEST, returns_cache=(4, 56), bare_layer=(5, 3), no_return_dict=(5, 3)
        ),
        is_rewritten=False,
        suffixes=("Model", "Block", "LMHeadModel"),
        attributes=("h", "attn"),
    ),
    "falcon": FamilyHistory(
        "Falcon",
        AttentionShape(cache_keyword="layer_past"),
        _late((4, 45), (4, 45), (4, 54), two_results=OLDEST, bare_layer=NEVER, no_return_dict=NEVER),
        is_rewritten=False,
        attributes=("h", "self_attention"),
    ),
}
BRIDGED = {name: family for name, family in KNOWN_FAMILIES.items() if family.is_bridged}


def attention_cache_keyword(family: str, release: Release) -> str:
    """The name under which a layer gets the cache, and hands it to its attention."""
    known = KNOWN_FAMILIES[family]
    if known.attention.cache_keyword or (family == "gpt2" and release < known.milestones.takes_cache):
        return "layer_past"
    return "past_key_value" if release < history.PLURAL_KEYWORD else history.cache_keyword(release)


# The stock families outside the bridge.
_RETURNS_CACHE = {
    (4, 48): "cohere gemma glm granite mixtral olmo olmo2 phi starcoder2",
    (4, 54): (
        "bloom codegen dbrx git gpt_neo gpt_neox_japanese gptj granitemoe granitemoeshared idefics jetmoe longt5 moshi "
        "mt5 olmoe persimmon phimoe pix2struct pop2piano qwen2_moe stablelm switch_transformers t5 udop umt5 whisper"
    ),
    (4, 56): (
        "autoformer bark bart bert bert_generation big_bird bigbird_pegasus biogpt blenderbot blenderbot_small "
        "bridgetower camembert clvp cpmant ctrl decision_transformer electra ernie fsmt gpt_bigcode imagegpt informer "
        "kosmos2 led m2m_100 marian mbart megatron_bert mpt musicgen musicgen_melody mvp nllb_moe pegasus pegasus_x "
        "plbart prophetnet rembert roberta roberta_prelayernorm roc_bert roformer seamless_m4t seamless_m4t_v2 "
        "speech_to_text speecht5 time_series_transformer trocr xglm xlm_roberta xlm_roberta_xl xmod"
    ),
}
_FIRST_WITH_CACHE = {name: first for first, names in _RETURNS_CACHE.items() for name in names.split()}


def first_returning_cache(family: str) -> Release:
    """The first release in which a family outside the bridge returns a Cache when it was given none."""
    return _FIRST_WITH_CACHE.get(family, OLDEST)


#: For a family whose cache had its heads folded into the batch, the first release in which it does not.
UNFOLDED: dict[str, Release] = {"bloom": history.BLOOM_UNFOLDED}

_RUNS_SDPA = {
    (4, 36): "bart falcon llama whisper",
    (4, 37): "mistral mixtral",
    (4, 39): "phi",
    (4, 41): "bert",
    (4, 42): "gpt2 gpt_neox",
    (4, 45): "phi3",
    (4, 46): "opt",
}
#: The first release in which each family's default backend was not eager.
RUNS_SDPA: dict[str, Release] = {name: first for first, names in _RUNS_SDPA.items() for name in names.split()}
