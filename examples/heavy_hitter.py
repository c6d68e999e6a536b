"""Heavy-hitter attention as it was written in 2023, for transformers 4.33. It knows nothing of kvcompat.

Each key head keeps its most recent tokens, and the older ones that have drawn the most attention.
The method is from "H2O: Heavy-Hitter Oracle for Efficient Generative Inference of Large Language Models".
"""

import torch
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding, apply_rotary_pos_emb

Pair = tuple[torch.Tensor, torch.Tensor]


class HeavyHitterAttention(nn.Module):
    """For one unpadded sequence at a time."""

    def __init__(self, stock: nn.Module, config: LlamaConfig, heavy: int, recent: int) -> None:
        super().__init__()
        self.heavy, self.recent = heavy, recent
        self.key_heads, self.size = stock.num_key_value_heads, stock.hidden_size // stock.num_heads
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = stock.q_proj, stock.k_proj, stock.v_proj, stock.o_proj
        self.rotary_emb = LlamaRotaryEmbedding(self.size, config.max_position_embeddings, base=config.rope_theta)

    def forward(
        self,
        hidden_states: torch.Tensor,
        attention_mask: torch.Tensor,
        position_ids: torch.Tensor,
        past_key_value: Pair | None = None,
        output_attentions: bool = False,
        use_cache: bool = False,
    ) -> tuple[torch.Tensor, None, Pair | None]:
        new = hidden_states.shape[1]
        projections = self.q_proj, self.k_proj, self.v_proj
        q, k, v = (project(hidden_states).view(1, new, -1, self.size).transpose(1, 2) for project in projections)
        cos, sin = self.rotary_emb(v, seq_len=int(position_ids.max()) + 1)
        q, k = apply_rotary_pos_emb(q, k, cos, sin, position_ids)
        if past_key_value is None:
            self.scores = k.new_zeros(self.key_heads, 0)
        else:
            k, v = torch.cat([past_key_value[0], k], dim=2), torch.cat([past_key_value[1], v], dim=2)

        length = k.shape[2]
        grouped = q.reshape(self.key_heads, -1, new, self.size)
        weights = grouped @ k[0, :, None].mT / self.size**0.5 + attention_mask[0, 0, :, -length:]
        weights = weights.softmax(-1)
        output = self.o_proj((weights @ v[0, :, None]).permute(2, 0, 1, 3).reshape(1, new, -1))

        self.scores = nn.functional.pad(self.scores, (0, new)) + weights.detach().sum((1, 2))
        if length > self.heavy + self.recent:
            hitters = self.scores[:, : -self.recent].topk(self.heavy).indices.sort().values
            latest = torch.arange(length - self.recent, length, device=k.device).expand(self.key_heads, -1)
            keep = torch.cat([hitters, latest], dim=1)
            rows = keep[None, :, :, None].expand(-1, -1, -1, self.size)
            k, v, self.scores = k.gather(2, rows), v.gather(2, rows), self.scores.gather(1, keep)
        return output, None, (k, v) if use_cache else None


def convert(model: LlamaForCausalLM, heavy: int, recent: int) -> LlamaForCausalLM:
    for layer in model.model.layers:
        layer.self_attn = HeavyHitterAttention(layer.self_attn, model.config, heavy, recent)
    return model
