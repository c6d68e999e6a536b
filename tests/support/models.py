"""Tiny models whose weights are the same on every release, and the old code that converts them."""

import copy
import importlib.util
import sys
import zlib
from pathlib import Path

import numpy as np
import torch
import transformers

from kvcompat.history.releases import parse

RELEASE = parse(transformers.__version__)
FIXTURES = Path(__file__).with_name("fixtures")
VOCABULARY, LAYERS = 61, 3

_SIZES = {"hidden_size": 32, "num_hidden_layers": LAYERS, "num_attention_heads": 4, "max_position_embeddings": 64}
_LLAMA = {**_SIZES, "intermediate_size": 48, "num_key_value_heads": 2, "rope_theta": 500.0, "rms_norm_eps": 1e-6}
SETTINGS = {
    "llama": _LLAMA,
    "mistral": {**_LLAMA, "sliding_window": 4096},
    "qwen2": _LLAMA,
    "phi3": _LLAMA,
    "gpt_neox": {**_SIZES, "intermediate_size": 48, "rotary_pct": 0.5, "rotary_emb_base": 500},
    "opt": {**_SIZES, "ffn_dim": 48, "word_embed_proj_dim": 32, "dropout": 0.0},
    "gpt2": {"n_embd": 32, "n_layer": LAYERS, "n_head": 4, "n_positions": 64}
    | dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0),
    "falcon": {**_SIZES, "rope_theta": 500.0},
}
#: Those that the host has.
FAMILIES = [name for name in SETTINGS if importlib.util.find_spec(f"transformers.models.{name}")]

# Phi-3 fuses these. With Llama's weights in them, and Qwen2's biases at zero, all four compute the same function.
_FUSED = {"qkv_proj": {"q_proj": 32, "k_proj": 16, "v_proj": 16}, "gate_up_proj": {"gate_proj": 48, "up_proj": 48}}


def _weight(name, shape):
    for fused, parts in _FUSED.items():
        if fused in name:
            return torch.cat([_weight(name.replace(fused, part), (rows, shape[1])) for part, rows in parts.items()])
    if name.endswith("bias"):
        return torch.zeros(shape)
    random = np.random.RandomState(zlib.crc32(name.replace("embed_out", "lm_head").encode()))
    return torch.from_numpy(random.normal(len(shape) == 1, 0.25, shape)).float()


def config_for(family="llama", **settings):
    tokens = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
    return transformers.AutoConfig.for_model(family, **copy.deepcopy({**tokens, **SETTINGS[family], **settings}))


def tiny(family="llama", backend=None, **settings):
    choice = {"attn_implementation": backend} if backend and RELEASE >= (4, 36) else {}
    model = transformers.AutoModelForCausalLM.from_config(config_for(family, **settings), **choice)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.copy_(_weight(name, weight.shape))
    return model.eval()


def tokens(count, seed=0, rows=1):
    return torch.from_numpy(np.random.RandomState(seed).randint(3, VOCABULARY, (rows, count)))


def padded(count=10):
    ids = tokens(count, rows=2)
    ids[1, :3] = 0
    return ids


def old_code(name, folder=FIXTURES):
    """Import a fixture afresh, so that it sees transformers as it is right now."""
    spec = importlib.util.spec_from_file_location(f"old_{name}", folder / f"{name}.py")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def generate(model, ids, count=6, **options):
    options = {"attention_mask": (ids != 0).long(), "do_sample": False, "pad_token_id": 0, **options}
    return model.generate(ids, max_new_tokens=count, **options)


def recompute(model, ids, count=6):
    """Greedy decoding with no cache."""
    for _ in range(count):
        ids = torch.cat([ids, model(ids, use_cache=False).logits[:, -1:].argmax(-1)], dim=1)
    return ids


def fed(model):
    """How many tokens each call gave the first old attention: proof that it ran, and that the cache was used."""
    return next(module.fed for module in model.modules() if hasattr(module, "fed"))


def close(got, wanted):
    torch.testing.assert_close(got, wanted, atol=2e-4, rtol=1e-4)


def count_inputs(model):
    counts = []
    model.get_input_embeddings().register_forward_hook(lambda _, args, __: counts.append(args[0].shape[1]))
    return counts
