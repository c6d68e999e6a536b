"""The attention functions, with the arguments of flash_attn 2.6. Tensors are [batch, tokens, heads, size]."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from kvcompat.errors import CompatError
from kvcompat.legacy.flash_attn.rotary import apply_rotary_emb

_ROWS = 512  # of scores at a time, so that memory grows with the keys alone


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """The last query lines up with the last key. A query that sees no key gives zeros."""
    if q.shape[2] % k.shape[2]:
        raise CompatError(f"{q.shape[2]} query heads cannot share {k.shape[2]} key heads.")
    keys, values = (x.transpose(1, 2)[:, :, None].float() for x in (k, v))
    scale = q.shape[3] ** -0.5 if softmax_scale is None else softmax_scale
    places = torch.arange(k.shape[1] - q.shape[1], k.shape[1], device=q.device)
    behind, ahead = window_size[0], 0 if causal else window_size[1]
    outputs, sums = [], []
    for queries, rows in zip(q.split(_ROWS, dim=1), places.split(_ROWS), strict=True):
        grouped = queries.transpose(1, 2).unflatten(1, (k.shape[2], -1)).float()
        scores = (grouped @ keys.mT).flatten(1, 2) * scale
        age = rows[:, None] - torch.arange(k.shape[1], device=q.device)
        if softcap:
            scores = softcap * (scores / softcap).tanh()
        if alibi_slopes is not None:
            scores = scores - alibi_slopes[..., None, None] * age.abs()
        hidden = ((age > behind) & (behind >= 0)) | ((-age > ahead) & (ahead >= 0))
        is_blind = hidden.all(-1, keepdim=True)
        scores = scores.masked_fill(hidden & ~is_blind, -torch.inf)
        weights = nn.functional.dropout(scores.softmax(-1).masked_fill(is_blind, 0), dropout_p)
        outputs.append((weights.unflatten(1, (k.shape[2], -1)) @ values).flatten(1, 2).transpose(1, 2).to(q.dtype))
        if return_attn_probs:
            sums.append(scores.logsumexp(-1).masked_fill(is_blind[:, 0], torch.inf))
    output = torch.cat(outputs, dim=1).contiguous()
    return (output, torch.cat(sums, dim=-1), None) if return_attn_probs else output


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """For sequences that follow one another along the first axis."""
    bounds = zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True)
    results = []
    for row, (asking, asked) in enumerate(bounds):
        slopes = alibi_slopes[row] if alibi_slopes is not None and alibi_slopes.dim() == 2 else alibi_slopes
        states = q[None, slice(*asking)], k[None, slice(*asked)], v[None, slice(*asked)]
        results.append(
            flash_attn_func(*states, dropout_p, softmax_scale, causal, window_size, softcap, slopes, False, True)
        )
    output = torch.cat([it[0][0] for it in results])
    return (output, torch.cat([it[1][0] for it in results], dim=-1), None) if return_attn_probs else output


def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, **kwargs: Any) -> Any:
    q, k, v = qkv.unbind(-3)
    return flash_attn_func(q, k, v, *args, **kwargs)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Any:
    k, v = kv.unbind(-3)
    return flash_attn_func(q, k, v, *args, **kwargs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *args: Any, **kwargs: Any
) -> Any:
    q, k, v = qkv.unbind(-3)
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *args, **kwargs)


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Any:
    k, v = kv.unbind(-3)
    return flash_attn_varlen_func(q, k, v, *args, **kwargs)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: Tensor | int | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """New keys and values are written into the cache, after the `cache_seqlens` that each row holds."""
    if block_table is not None:
        raise CompatError("The stand-in for flash_attn has no paged cache. Leave out block_table.")

    def per_row(given: Any, default: Any) -> list[int]:
        return torch.as_tensor(default if given is None else given).expand(len(q)).tolist()

    places = (
        per_row(cache_batch_idx, range(len(q))),
        per_row(cache_leftpad, 0),
        per_row(cache_seqlens, k_cache.shape[1]),
    )
    results = []
    for row, (place, start, end) in enumerate(zip(*places, strict=True)):
        queries = q[row, None]
        if k is not None and v is not None:
            keys = k[row, None]
            if rotary_cos is not None and rotary_sin is not None:
                tables = rotary_cos[end:], rotary_sin[end:]
                keys = apply_rotary_emb(keys, *tables, rotary_interleaved)
                if not causal and window_size == (-1, -1):  # then every query stands at the first new place
                    tables = tables[0][:1].expand(q.shape[1], -1), tables[1][:1].expand(q.shape[1], -1)
                queries = apply_rotary_emb(queries, *tables, rotary_interleaved)
            new, end = slice(end, end + k.shape[1]), end + k.shape[1]
            k_cache[place, new], v_cache[place, new] = keys[0], v[row]
        slopes = alibi_slopes[row] if alibi_slopes is not None and alibi_slopes.dim() == 2 else alibi_slopes
        held = k_cache[place, None, start:end], v_cache[place, None, start:end]
        results.append(
            flash_attn_func(queries, *held, 0.0, softmax_scale, causal, window_size, softcap, slopes, False, True)
        )
    output, sums = (torch.cat([it[which] for it in results]) for which in range(2))
    return (output, sums) if return_softmax_lse else output
