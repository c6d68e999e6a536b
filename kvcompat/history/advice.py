"""What to use in place of a removed name. `names` says when it was removed."""

import re
from functools import cache

from kvcompat import history
from kvcompat.history import names
from kvcompat.history.releases import ALWAYS, Release

_ONE_CLASS = "one attention class now serves every backend; patch that"
_COPY = "copy it from the release that you used"

_FOR_NAMES = {
    "SinkCache": "use kvcompat.SinkCache",
    r"(Llama|Mistral|Mixtral|Qwen2|Gemma2?|Phi3?|GPTNeoX)(FlashAttention2|SdpaAttention)": _ONE_CLASS,
    r"OptFlashAttention2|OPTSdpaAttention|(LLAMA|MISTRAL|MIXTRAL|QWEN2|GPT_NEOX|OPT)_ATTENTION_CLASSES": _ONE_CLASS,
    r"\w+(Linear|DynamicNTK)ScalingRotaryEmbedding|RotaryEmbedding": "use kvcompat.helpers.RotaryTable",
    r"(Quantized|Static)?CacheConfig": "pass the settings to the cache itself",
    r"HybridCache|OffloadedCache|(Quanto|HQQ)QuantizedCache": "use StaticCache, DynamicCache or QuantizedCache",
    r"LogitsWarper": "derive from LogitsProcessor",
    r"top_k_top_p_filtering": "use TopKLogitsWarper and TopPLogitsWarper",
    r"(GreedySearch|Sample|BeamSearch|BeamSample)(DecoderOnly|EncoderDecoder)?Output": "use GenerateOutput",
    r"(Constrained)?Beam(Search)?Scorer|\w*Constraint|HammingDiversityLogitsProcessor": _COPY,
    r"ForceTokensLogitsProcessor|LLAMA_(INPUTS|START)_DOCSTRING|_CONFIG_FOR_DOC": _COPY,
    r"_get_unpad_data|attention_mask_func|Phi3\w+ScaledRotaryEmbedding": _COPY,
    r"MixtralBlockSparseTop2MLP|load_tf_weights_in_\w+|get_embed_positions": _COPY,
    r"_make_causal_mask|_expand_mask|_crop_past_key_values": "use its counterpart in kvcompat.helpers",
    r"is_torch_fx_available|is_torch_sdpa_available": "it is always true now",
    r"is_flash_attn_available": "use is_flash_attn_2_available",
    r"AdamW": "use torch.optim.AdamW, whose defaults differ",
    r"AutoModelWithLMHead": "use AutoModelForCausalLM",
    r"(TransfoXL|OpenLlama|GPTSanJapanese|XLMProphetNet|Jukebox)\w+": "its model was dropped; remove it",
    r"LossKwargs|KwargsForCausalLM": "use TransformersKwargs",
}
_FOR_MODULES = {
    "transformers.generation.beam_search": _COPY,
    "transformers.generation.beam_constraints": _COPY,
    "transformers.deepspeed": "import it from transformers.integrations.deepspeed",
}


@cache
def advice_for(origin: str, release: Release) -> str:
    """For a dotted name that this release lacks, if there is any to give. Otherwise empty."""
    for path, advice in _FOR_MODULES.items():
        if f"{origin}.".startswith(f"{path}.") and names.lifetime(path).last < release:
            return advice
    module, _, name = origin.rpartition(".")
    advice = next((advice for pattern, advice in _FOR_NAMES.items() if re.fullmatch(pattern, name)), "")
    return advice if advice and origin.startswith("transformers.") and _is_gone(module, name, release) else ""


def _is_gone(module: str, name: str, release: Release) -> bool:
    """A name that the table does not date may be in a family that it leaves out."""
    if name == "SinkCache":  # it stayed for a while as a class that only raises
        return release not in history.SINK_CACHE
    if name in names.lifetimes(module):
        lifetime = names.lifetime(module, name)
        return lifetime.last < release or lifetime == ALWAYS
    return names.lifetime(module).last < release or ".modeling_flash_attention_utils" not in module
