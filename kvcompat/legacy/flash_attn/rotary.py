"""`flash_attn.layers.rotary`."""

import torch
from torch import Tensor


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: Tensor | int = 0,
) -> Tensor:
    """`x` is [batch, tokens, heads, size], and each table has one column for each pair of channels that turns."""
    rows = torch.as_tensor(seqlen_offsets, device=x.device).view(-1, 1) + torch.arange(x.shape[1], device=x.device)
    cos, sin, width = cos[rows][:, :, None].float(), sin[rows][:, :, None].float(), 2 * cos.shape[-1]
    axis = -1 if interleaved else -2
    first, second = x[..., :width].float().unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(axis)
    turned = torch.stack((first * cos - second * sin, second * cos + first * sin), axis).flatten(-2)
    result = torch.cat((turned.to(x.dtype), x[..., width:]), dim=-1)
    return x.copy_(result) if inplace else result
