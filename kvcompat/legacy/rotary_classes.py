"""Teach transformers' rotary classes, and `apply_rotary_pos_emb`, their old signatures."""

import inspect
from typing import Any

import torch
from torch import nn

from kvcompat.host.compiler import is_compiling
from kvcompat.legacy import rope
from kvcompat.legacy.attributes import own
from kvcompat.legacy.caller import old_call
from kvcompat.legacy.journal import journal
from kvcompat.legacy.origin import users_method
from kvcompat.legacy.rotary import RotaryEmbedding, build_own_tables

_OLD_ARGUMENTS = ("dim", "max_position_embeddings", "base", "device", "scaling_factor", "rope_type")
_SCALINGS = ("LinearScaling", "DynamicNTKScaling")
_BARE = "_kvcompat_bare"  # marks a module that the installed constructor could not have built


def takes_seq_len(rotary_class: type[nn.Module]) -> bool:
    """Whether its forward is the old one, which returns tables."""
    parameters = inspect.signature(rotary_class.forward).parameters
    return "seq_len" in parameters and "position_ids" not in parameters


def restore(modeling: Any, prefix: str, stock: Any, old: type[RotaryEmbedding]) -> None:
    """`old` is what `stock` was like in the tuple era."""
    for name in ("inv_freq", "max_seq_len_cached", "_set_cos_sin_cache"):
        journal.add(stock, name, vars(RotaryEmbedding)[name])
    for name in ("cos_cached", "sin_cached"):  # read-only properties in 4.38-4.40, which subclasses cannot fill
        journal.set(stock, name, vars(RotaryEmbedding)[name])
    journal.set(stock, "returned_whole_tables", old.returned_whole_tables)
    if not users_method(stock, "__init__"):
        journal.wrap(stock, "__init__", _constructor)

    names = [f"{prefix}{scaling}RotaryEmbedding" for scaling in _SCALINGS]
    for cls in (stock, *(getattr(modeling, name) for name in names if hasattr(modeling, name))):
        if "forward" in vars(cls) and not users_method(cls, "forward"):
            journal.wrap(cls, "forward", lambda original: _forward(original, old))
    for name in names:
        journal.add(modeling, name, type(name, (stock,), {"__module__": modeling.__name__}))

    if not hasattr(modeling, "apply_rotary_pos_emb"):
        journal.set(modeling, "apply_rotary_pos_emb", rope.apply_rotary_pos_emb)
    elif not users_method(modeling, "apply_rotary_pos_emb"):
        journal.wrap(modeling, "apply_rotary_pos_emb", _apply)


def _constructor(original: Any) -> Any:
    known = inspect.signature(original).parameters

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        given = {**dict(zip(_OLD_ARGUMENTS, args, strict=False)), **kwargs}
        dim = given.get("dim", given.get("head_dim"))  # Falcon's name for it
        if not isinstance(dim, int) or given.get("config") is not None or "head_dim" in known:
            original(self, *args, **kwargs)
            return
        if "dim" in known and given.keys() <= known.keys():
            original(self, *args, **kwargs)
        else:
            nn.Module.__init__(self)
            vars(self).update({_BARE: True, "rope_type": given.get("rope_type")})
        settings = given.get("max_position_embeddings", 2048), given.get("base", 10000), given.get("scaling_factor")
        RotaryEmbedding.remember(self, dim, *settings)
        if own(self, "cos_cached") is None:
            build_own_tables(self)

    return __init__


def _forward(original: Any, old: type[RotaryEmbedding]) -> Any:
    parameters = inspect.signature(original).parameters
    wants_positions = "position_ids" in parameters and "key" not in parameters

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        positions = args[1] if len(args) > 1 else kwargs.get("position_ids")
        if _BARE not in vars(self):
            if isinstance(positions, torch.Tensor) and positions.dim() == 2:
                return original(self, *args, **kwargs)
            if not wants_positions and (is_compiling() or old_call.get() is None):
                return original(self, *args, **kwargs)
        return old.forward(self, *args, **kwargs)

    return forward


def _apply(original: Any) -> Any:
    takes_positions = "position_ids" in inspect.signature(original).parameters

    def apply_rotary_pos_emb(q: Any, k: Any, cos: Any, sin: Any, *args: Any, **kwargs: Any) -> Any:
        positions = args[0] if args else kwargs.get("position_ids", 0)
        if isinstance(positions, torch.Tensor) and cos.dim() != 3:
            return rope.apply_rotary_pos_emb(q, k, cos, sin, *args, **kwargs)
        if not takes_positions and not isinstance(positions, int):  # it would land in `unsqueeze_dim`
            kwargs.pop("position_ids", None)
            args = args[1:]
        return original(q, k, cos, sin, *args, **kwargs)

    return apply_rotary_pos_emb
