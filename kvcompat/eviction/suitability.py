"""Whether a cache that attends by itself would bypass code of the user's in a stock decoder."""

from typing import Any

from kvcompat.dating.origin import users_function, users_method
from kvcompat.errors import CompatError
from kvcompat.eviction.bounded import BoundedCache
from kvcompat.eviction.rotary_modules import rotary_module
from kvcompat.host.attention import ATTENTION_FUNCTIONS
from kvcompat.host.modules import backend_of, member_of
from kvcompat.host.structure import Structure

_CALLED_BY_ATTENTION = ("apply_rotary_pos_emb", "rotate_half", "eager_attention_forward")
_STOCK_BACKENDS = ("eager", "sdpa", "flash_attention", "flex_attention", "kernels-community/")


def check_backend(cache: BoundedCache, config: Any) -> None:
    backend = backend_of(config)
    if piece := users_function((ATTENTION_FUNCTIONS or {}).get(backend)):
        refuse_users_code(cache, piece.__qualname__)
    if not backend.startswith(_STOCK_BACKENDS):
        refuse_users_code(cache, f"The attention backend {backend!r}")


def check_pieces(cache: BoundedCache, family: Structure, decoder: Any, attentions: list[Any]) -> None:
    rotating = attentions[:1] if member_of(decoder, "rotary_emb") else attentions
    pieces = [
        *(users_function(vars(family.modeling).get(name)) for name in _CALLED_BY_ATTENTION),
        *(users_method(decoder if isinstance(owner, type) else owner, name) for owner, name in family.mask_builders),
        *(users_method(rotary_module(decoder, module), "forward") for module in rotating),
    ]
    if piece := next(filter(None, pieces), None):
        refuse_users_code(cache, piece.__qualname__)
    check_backend(cache, decoder.config)


def refuse_users_code(cache: BoundedCache, source: str) -> None:
    raise CompatError(
        f"{source} changes how this model attends, and {type(cache).__name__} is only right for the stock attention. "
        "Use one or the other."
    )
