"""Pieces of attention that are plain functions of tensors."""

import torch


def split_heads(tensor: torch.Tensor, num_attention_heads: int, attn_head_size: int) -> torch.Tensor:
    return tensor.unflatten(-1, (num_attention_heads, attn_head_size)).transpose(1, 2)


def merge_heads(
    tensor: torch.Tensor, num_attention_heads: int | None = None, attn_head_size: int | None = None
) -> torch.Tensor:
    return tensor.transpose(1, 2).flatten(2).contiguous()
