"""Whether a cache that attends by itself is right for a model."""

from typing import Any

from kvcompat.dating.origin import users_function, users_method
from kvcompat.errors import CompatError
from kvcompat.eviction.bounded import BoundedCache
from kvcompat.eviction.rotation import rotary_module
from kvcompat.host.modules import backend_of, member_of
from kvcompat.host.structure import Structure
from kvcompat.ops.rotary import Rope

_CALLED_BY_ATTENTION = ("apply_rotary_pos_emb", "rotate_half", "eager_attention_forward")
_STOCK_BACKENDS = ("eager", "sdpa", "flash_attention_2", "flash_attention_3", "flex_attention")
#: Those whose projections and scores the caches are known to redo exactly.
SERVED = "llama", "mistral", "qwen2", "phi3", "gpt_neox", "opt", "gpt2", "falcon"


def check_family(cache: BoundedCache, name: str) -> None:
    if name not in SERVED:
        raise CompatError(
            f"{type(cache).__name__} does not know how a {name} model attends. It works with {', '.join(SERVED)}."
        )


def check_config(cache: BoundedCache, family: Structure, config: Any) -> None:
    check_family(cache, family.name)
    is_rotary = family.rotary_class is not None and not getattr(config, "alibi", False)
    windows = (family.window(config, index) for index in range(config.num_hidden_layers))
    cache.check_model(Rope.from_config(config).kind if is_rotary else None, min(filter(None, windows), default=None))


def check_model(cache: BoundedCache, family: Structure, decoder: Any, attentions: list[Any]) -> None:
    """Refuse a model that the cache cannot serve, or one with pieces of the user's that it would not honour."""
    check_config(cache, family, decoder.config)
    backend = backend_of(decoder.config)
    registry = getattr(family.modeling, "ALL_ATTENTION_FUNCTIONS", {})
    rotating = attentions[:1] if member_of(decoder, "rotary_emb") else attentions
    pieces = [
        *(users_method(family.modeling, name) for name in _CALLED_BY_ATTENTION),
        *(users_method(decoder if isinstance(owner, type) else owner, name) for owner, name in family.mask_builders),
        *(users_method(rotary_module(decoder, module), "forward") for module in rotating),
        users_function(registry.get(backend)),
    ]
    if piece := next(filter(None, pieces), None):
        refuse_users_code(cache, piece.__qualname__)
    if backend not in _STOCK_BACKENDS:
        refuse_users_code(cache, f"The attention backend {backend!r}")


def refuse_users_code(cache: BoundedCache, source: str) -> None:
    raise CompatError(
        f"{source} changes how this model attends, and {type(cache).__name__} is only right for the stock attention. "
        "Use one or the other."
    )
