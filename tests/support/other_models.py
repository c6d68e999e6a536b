"""Tiny models of other families, and old repositories as the hub holds them."""

import torch
import transformers

from tests.support.models import VOCABULARY, _weight

TOKENS = {
    "vocab_size": VOCABULARY,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
    "decoder_start_token_id": 1,
}
_HALVES = {
    f"{half}_{size}": value
    for half in ("encoder", "decoder")
    for size, value in (("layers", 2), ("attention_heads", 4), ("ffn_dim", 48))
}
OTHERS = {
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},
    "gptj": {"n_embd": 32, "n_layer": 2, "n_head": 4, "rotary_dim": 4},
    "mpt": {"d_model": 32, "n_layers": 2, "n_heads": 4, "use_cache": True},
    "gemma": {
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "max_position_embeddings": 64,
    },
    "t5": {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4, "dropout_rate": 0.0},
    "bart": {"d_model": 32, "dropout": 0.0, "forced_eos_token_id": None, **_HALVES},
    "whisper": {"d_model": 32, "num_mel_bins": 4, "max_source_positions": 5, **_HALVES},
}
_ALIKE = {"gpt_bigcode": "gptj"}


def seeded(model):
    """With weights that are the same on every release."""
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.copy_(_weight(name.replace("experts.gate_up_proj", "experts"), weight.shape))
    return model.eval()


def other(family, **settings):
    config = transformers.AutoConfig.for_model(
        family, **TOKENS, **(OTHERS.get(_ALIKE.get(family, family)) or OTHERS["gemma"]), **settings
    )
    kind = "SpeechSeq2Seq" if family == "whisper" else "Seq2SeqLM" if config.is_encoder_decoder else "CausalLM"
    return seeded(getattr(transformers, f"AutoModelFor{kind}").from_config(config))


def watched(model):
    """How many tokens each call embeds: proof that the cache was used."""
    fed = []
    model = model.get_decoder() if model.config.is_encoder_decoder else model
    model.get_input_embeddings().register_forward_hook(lambda _, args, __: fed.append(args[0].shape[1]))
    return fed


def checkpoint(model, folder, without=()):
    """As 4.33 saved it: every name of a tied weight, in a pickle."""
    model.config.save_pretrained(folder)
    state = {name: value for name, value in model.state_dict().items() if not name.endswith(tuple(without))}
    torch.save(state, folder / "pytorch_model.bin")
    return folder
