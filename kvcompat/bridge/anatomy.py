"""The parts of each family's stock attention, for the caches that attend by themselves."""

import inspect
from typing import Any

import torch

from kvcompat.bridge.families.base import Family
from kvcompat.bridge.families.falcon import Falcon
from kvcompat.bridge.families.gpt2 import GPT2
from kvcompat.bridge.families.gpt_neox import GPTNeoX
from kvcompat.bridge.families.llama import Llama
from kvcompat.bridge.families.opt import OPT
from kvcompat.caches.attention import Scoring
from kvcompat.caches.bounded import BoundedCache
from kvcompat.caches.rotation import Rotary
from kvcompat.errors import CompatError
from kvcompat.host.sinks import MASK_BUILDERS
from kvcompat.introspection.origin import users_function, users_method
from kvcompat.legacy.attention import split_heads
from kvcompat.legacy.attributes import own
from kvcompat.legacy.rope import Rope

_CALLED_BY_ATTENTION = ("apply_rotary_pos_emb", "rotate_half", "eager_attention_forward")
_STOCK_BACKENDS = ("eager", "sdpa", "flash_attention_2", "flash_attention_3", "flex_attention")


def project(family: Family, module: Any, hidden: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Queries, keys and values as [batch, heads, tokens, size], with each key head once."""
    match family:
        case Llama():
            parts = family.project(module, hidden)
        case OPT():
            parts = module.q_proj(hidden), module.k_proj(hidden), module.v_proj(hidden)
        case GPT2():
            parts = module.c_attn(hidden).split(module.split_size, -1)
        case GPTNeoX():
            return split_heads(module.query_key_value(hidden), -1, 3 * module.head_size).chunk(3, -1)
        case Falcon():
            heads = family.head_counts(module.config)[0]
            groups = module.query_key_value(hidden).unflatten(-1, (heads, -1, module.head_dim))
            parts = tuple(x.flatten(2) for x in groups.tensor_split((-2, -1), 3))
    shape = *hidden.shape[:2], -1, module.head_dim
    return tuple([x.view(shape).transpose(1, 2) for x in parts])


def project_back(family: Family, module: Any, mixed: torch.Tensor) -> torch.Tensor:
    mixed = mixed.transpose(1, 2).flatten(2)
    match family:
        case Llama():
            return module.o_proj(mixed)
        case OPT():
            return module.out_proj(mixed)
        case GPT2():
            return module.resid_dropout(module.c_proj(mixed))
    return module.dense(mixed)


def scoring(family: Family, config: Any, module: Any, index: int, size: int) -> Scoring:
    scale, slopes = vars(module).get("scaling", size**-0.5), None
    if isinstance(family, GPT2):
        scale = size**-0.5 if module.scale_attn_weights else 1.0
        scale /= index + 1 if module.scale_attn_by_inverse_layer_idx else 1
    if isinstance(family, Falcon) and config.alibi:  # its bias at position 1, in the type that it multiplies in
        two_tokens = torch.ones(1, 2, dtype=torch.long)
        slopes = family.modeling.build_alibi_tensor(two_tokens, config.num_attention_heads, torch.bfloat16)[..., 1]
    return Scoring(scale, family.window(config, index), slopes)


def _rotary_module(decoder: Any, attention: Any) -> Any:
    """None for ALiBi too, under which Falcon keeps a module that it does not use."""
    module = own(decoder, "rotary_emb") or own(attention, "rotary_emb") or own(attention, "maybe_rotary")
    return None if getattr(decoder.config, "alibi", False) else module


def rotary_of(decoder: Any, attention: Any, length: int) -> Rotary | None:
    module = _rotary_module(decoder, attention)
    return None if module is None else Rotary.of_module(module, decoder.config, length)


def mask_builders(family: Family) -> list[tuple[Any, str]]:
    """The owner and the name of each one that the installed decoder calls."""
    decoder, names = family.decoder_class, MASK_BUILDERS & family.decoder_names
    if family.host_speaks_tuples and "_update_causal_mask" in names:  # OPT's returned two masks then
        names = MASK_BUILDERS.intersection(inspect.unwrap(decoder._update_causal_mask).__code__.co_names)
    return [(family.modeling if hasattr(family.modeling, name) else decoder, name) for name in sorted(names)]


def check_config(cache: BoundedCache, family: Family, config: Any) -> None:
    is_rotary = family.rotary is not None and not getattr(config, "alibi", False)
    windows = (family.window(config, index) for index in range(config.num_hidden_layers))
    cache.check_model(Rope.from_config(config).kind if is_rotary else None, min(filter(None, windows), default=None))


def check_model(cache: BoundedCache, family: Family, decoder: Any, attentions: list[Any]) -> None:
    """Refuse a model that the cache cannot serve, or one with pieces of the user's that it would not honour."""
    check_config(cache, family, decoder.config)
    backend = getattr(decoder.config, "_attn_implementation", None) or "eager"
    registry = getattr(family.modeling, "ALL_ATTENTION_FUNCTIONS", {})
    rotating = attentions[:1] if own(decoder, "rotary_emb") else attentions
    pieces = [
        *(users_method(family.modeling, name) for name in _CALLED_BY_ATTENTION),
        *(users_method(decoder if isinstance(owner, type) else owner, name) for owner, name in mask_builders(family)),
        *(users_method(_rotary_module(decoder, module), "forward") for module in rotating),
        users_function(registry.get(backend)),
    ]
    if piece := next(filter(None, pieces), None):
        refuse_own_code(cache, piece.__qualname__)
    if backend not in _STOCK_BACKENDS:
        refuse_own_code(cache, f"The attention backend {backend!r}")


def refuse_own_code(cache: BoundedCache, source: str) -> None:
    raise CompatError(
        f"{source} changes how this model attends, and {type(cache).__name__} is only right for the stock attention. "
        "Use one or the other."
    )
