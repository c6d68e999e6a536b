"""Pieces of old attention that the model families share."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from kvcompat import history
from kvcompat.host.cache import Pair
from kvcompat.host.modules import backend_of, config_of, kept, member_of
from kvcompat.legacy.attributes import Restored
from kvcompat.legacy.calls import old_call
from kvcompat.legacy.placement import follow, rotary_for
from kvcompat.legacy.rotary import RotaryEmbedding
from kvcompat.ops import masks
from kvcompat.ops.attention import split_heads
from kvcompat.ops.rotary import Rope, is_altered, rope_of, shared


class CacheLayer(NamedTuple):
    """One layer of a `Cache`, where tuple attention takes its own pair."""

    cache: Any
    layer_idx: int
    stored: int
    cache_kwargs: dict[str, Any]


def append(past: Any, keys: torch.Tensor, values: torch.Tensor, **angles: torch.Tensor) -> Pair:
    if past is None:
        return keys, values
    if isinstance(past, CacheLayer):
        return past.cache.update(keys, values, past.layer_idx, angles | past.cache_kwargs)
    return torch.cat((past[0], keys), dim=-2), torch.cat((past[1], values), dim=-2)


def stored_in(past: Any) -> int:
    return 0 if past is None else past.stored if isinstance(past, CacheLayer) else past[0].shape[-2]


def table_length(module: Any, past: Any, positions: torch.Tensor) -> int:
    """How many rows of a rotary table a step needs.

    Reading positions on a device would wait for it. So there the caller's are trusted, as they were, to lie among the
    keys, unless tokens have been evicted. Flash attention always read them.
    """
    keys, call = positions.shape[-1] + stored_in(past), old_call.get()
    is_read = positions.is_cpu or "flash" in backend_of(config_of(module))
    is_trusted = call and call.reach <= keys and (call.has_counted_positions or not is_read)
    return keys if is_trusted else max(keys, int(positions.max()) + 1)


def tables_for(module: Any, values: torch.Tensor, past: Any, positions: torch.Tensor) -> Pair:
    rotary, length = module.rotary_emb, table_length(module, past, positions)
    if not positions.is_cpu and type(rotary) is RotaryEmbedding and not is_altered(rotary):
        length = max(length, rope_of(rotary).first_length)  # these rows cost nothing, and serve positions with gaps
    return rotary(values, seq_len=length)


def cut(mask: Any, keys: torch.Tensor) -> Any:
    """From 4.38 a mask could be wider than the keys."""
    call = old_call.get()
    return mask if mask is None or call is None or call.release < history.SQUARE_MASK else mask[..., : keys.shape[-2]]


def shape_heads(self: Any, tensor: torch.Tensor, seq_len: int, bsz: int) -> torch.Tensor:
    """The old `_shape` method."""
    return split_heads(tensor.view(bsz, seq_len, self.num_heads * self.head_dim), -1, self.head_dim).contiguous()


def causal_softmax(module: Any, scores: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
    """For the families whose attention hides the future itself, and gets a mask for padding alone."""
    queries, keys = scores.shape[-2:]
    visible = module.bias if module.bias.shape[-1] >= keys else _triangle(keys, scores.device)
    scores = scores.masked_fill(~visible[:, :, keys - queries : keys, :keys].bool(), torch.finfo(scores.dtype).min)
    return (scores if mask is None else scores + mask).softmax(-1)


def with_causality(mask: torch.Tensor | None, queries: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
    """An additive mask, of padding alone or of anything more, that hides the future too."""
    new, total = queries.shape[-2], keys.shape[-2]
    causal = masks.make_causal_mask((1, new), queries.dtype, queries.device, total - new)
    return causal if mask is None else torch.minimum(mask[..., :total], causal)


def taking_head_mask(stock: Any) -> Callable[..., Pair]:
    """The `_attn` method as it was, from the host's, which hides neither the future nor heads."""
    stock = inspect.unwrap(stock)

    def _attn(module: Any, query: Any, key: Any, value: Any, attention_mask: Any = None, head_mask: Any = None) -> Pair:
        mixed, weights = stock(module, query, key, value, with_causality(attention_mask, query, key))
        return (mixed, weights) if head_mask is None else (mixed * head_mask, weights * head_mask)

    return _attn


def _triangle(size: int, device: torch.device) -> torch.Tensor:
    return shared(("triangle", size, device), lambda: torch.ones(1, 1, size, size, dtype=torch.bool).tril().to(device))


def _causal_buffer(module: Any) -> torch.Tensor:
    call = old_call.get()
    assert call is not None
    triangle = kept(module)["bias"] = _triangle(module.config.max_position_embeddings, call.device)
    return triangle


def causal_buffers(masked_bias: float, name: str = "bias") -> dict[str, Any]:
    # Other code takes any module with a `bias` for a linear layer, so only old attention sees these.
    return {
        name: Restored(_causal_buffer, in_old_calls_only=True),
        "masked_bias": Restored(lambda _: torch.tensor(masked_bias), in_old_calls_only=True),
    }


def layer_rotary(kind: type[RotaryEmbedding] = RotaryEmbedding) -> Restored:
    return Restored(lambda module: rotary_for(module, kind.__name__, lambda: kind.from_config(module.config)))


def init_rope(kind: type[RotaryEmbedding] = RotaryEmbedding) -> Callable[[Any], None]:
    """The `_init_rope` method, which old code calls again once it has changed the settings."""

    def _init_rope(module: Any) -> None:
        rope = Rope.from_config(module.config)
        rope = replace(rope, base=member_of(module, "rope_theta") or rope.base)
        module.rotary_emb = follow(kind.from_config(module.config, rope), module)

    return _init_rope
