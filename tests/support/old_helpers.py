"""Old helpers, called as old code calls them. Their results are recorded with the scenarios'."""

import torch
from transformers.models.falcon import modeling_falcon as falcon
from transformers.models.gpt_neox import modeling_gpt_neox as neox
from transformers.models.llama import modeling_llama as llama
from transformers.models.opt import modeling_opt as opt

from tests.support.models import config_for, tiny

CPU, PADDING = torch.device("cpu"), torch.tensor([[1, 1, 1, 1], [0, 1, 1, 0]])
STATES = torch.arange(24.0).view(1, 2, 3, 4).sin()


def _grown(rotary):
    """Tables within the trained length, beyond it, and within it again."""
    return [rotary(STATES, seq_len=length)[1] for length in (2, 6, 3)]


def _applied(module, rotary):
    return module.apply_rotary_pos_emb(STATES, -STATES, *rotary(STATES, seq_len=5), torch.tensor([[4, 0, 2]]))


def _rotary_subclass():
    class Halved(llama.LlamaRotaryEmbedding):
        def _set_cos_sin_cache(self, seq_len, device, dtype):
            self.max_seq_len_cached = seq_len
            angles = torch.outer(torch.arange(seq_len) / 2, self.inv_freq).repeat(1, 2)[None, None]
            self.register_buffer("cos_cached", angles.cos(), persistent=False)
            self.register_buffer("sin_cached", angles.sin(), persistent=False)

    return _grown(Halved(4, max_position_embeddings=4))


def _edited_frequencies():
    rotary = llama.LlamaRotaryEmbedding(4, 4)
    rotary.inv_freq = rotary.inv_freq / 3
    rotary._set_cos_sin_cache(8, CPU, torch.float32)
    return _grown(rotary)


def _attributes():
    attention = tiny().model.layers[0].self_attn
    names = "num_heads", "num_key_value_heads", "hidden_size", "max_position_embeddings", "rope_theta"
    return [torch.tensor([getattr(attention, name) for name in names]), attention.rotary_emb.inv_freq]


HELPERS = {
    "rotary": lambda: _grown(llama.LlamaRotaryEmbedding(4, 4, 100)),
    "rotary_linear": lambda: _grown(llama.LlamaLinearScalingRotaryEmbedding(4, 4, scaling_factor=3.0)),
    "rotary_dynamic": lambda: _grown(llama.LlamaDynamicNTKScalingRotaryEmbedding(4, 4, scaling_factor=3.0)),
    "rotary_neox": lambda: _grown(neox.GPTNeoXRotaryEmbedding(4, 4, base=100))[:1],
    "rotary_falcon": lambda: falcon.FalconRotaryEmbedding(4, base=100)(STATES[0], -STATES[0], 2),
    "rotary_subclass": _rotary_subclass,
    "rotary_edited": _edited_frequencies,
    "apply": lambda: _applied(llama, llama.LlamaRotaryEmbedding(4)),
    "apply_neox": lambda: _applied(neox, neox.GPTNeoXRotaryEmbedding(4, 8)),
    "causal_mask": lambda: [module._make_causal_mask((2, 2), torch.float16, CPU, 2) for module in (llama, opt)],
    "expand_mask": lambda: [llama._expand_mask(PADDING, torch.float16, length) for length in (None, 1)],
    "falcon_masks": lambda: [falcon._make_causal_mask((2, 2), CPU, 2), falcon._expand_mask(PADDING, 2)],
    "decoder_mask": lambda: [tiny().model._prepare_decoder_attention_mask(PADDING, (2, 3), STATES.half(), 1)],
    "attributes": _attributes,
    "neox_config": lambda: [torch.tensor([(c := config_for("gpt_neox")).rotary_pct, c.rotary_emb_base])],
}


def measure(helper):
    results = HELPERS[helper]()
    numbers = [round(number, 5) for result in results for number in result.double().flatten().tolist()]
    return {"lengths": [[str(result.dtype), *result.shape] for result in results], "numbers": numbers}
