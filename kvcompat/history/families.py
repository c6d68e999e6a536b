"""The changes that each model family made in its own time."""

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


MILESTONES = {
    "llama": Milestones(),
    "mistral": Milestones(cache_position=(4, 42), rotates_rows=(4, 42), angles=(4, 48)),
    "qwen2": Milestones(cache_position=(4, 42), rotates_rows=(4, 45), angles=(4, 45)),
    "phi3": Milestones(cache_position=(4, 42), rotates_rows=(4, 41), angles=(4, 48)),
    "opt": _late((4, 49), NEVER, (4, 54), bare_layer=(5, 4), no_return_dict=(5, 4)),
    # These three have always taken a second result alone.
    "gpt_neox": _late((4, 45), (4, 45), (4, 49), two_results=OLDEST, bare_layer=(5, 2)),
    "gpt2": _late(
        (4, 52), NEVER, (4, 52), two_results=OLDEST, returns_cache=(4, 56), bare_layer=(5, 3), no_return_dict=(5, 3)
    ),
    "falcon": _late((4, 45), (4, 45), (4, 54), two_results=OLDEST, bare_layer=NEVER, no_return_dict=NEVER),
}


def attention_cache_keyword(family: str, release: Release) -> str:
    """The name under which a layer gets the cache, and hands it to its attention."""
    if family in ("gpt_neox", "falcon") or (family == "gpt2" and release < MILESTONES[family].takes_cache):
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
#: The first release in which each family returns a Cache when it was given none.
RETURNS_CACHE: dict[str, Release] = {name: first for first, names in _RETURNS_CACHE.items() for name in names.split()}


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
