"""When the stock families outside the bridge stopped returning tuples."""

from kvcompat.release import Release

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

#: Bloom's keys were [batch * heads, dim, tokens], and its values [batch * heads, tokens, dim].
BLOOM_UNFOLDS_FROM: Release = (4, 44)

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
