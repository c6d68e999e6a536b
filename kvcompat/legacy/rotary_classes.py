"""Teach transformers' rotary classes, and `apply_rotary_pos_emb`, their old signatures."""

import inspect
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from kvcompat import history
from kvcompat.dating.callers import caller_date, module_called_by_host
from kvcompat.dating.functions import named, parameter_names
from kvcompat.dating.origin import users_function, users_method
from kvcompat.host import capabilities
from kvcompat.host.compiler import is_compiling, is_tracing
from kvcompat.host.modules import kept, member_of
from kvcompat.host.structure import Structure
from kvcompat.legacy import placement, rope
from kvcompat.legacy.attributes import Restored, revive
from kvcompat.legacy.calls import old_call
from kvcompat.legacy.rotary import RotaryEmbedding, build_users_tables, shaped
from kvcompat.ops.rotary import is_altered, rope_of
from kvcompat.patching import journal

_OLD_ARGUMENTS = ("dim", "max_position_embeddings", "base", "device", "scaling_factor", "rope_type")
_APPLY = "apply_rotary_pos_emb"
_KNOWN_ARGUMENTS = {*_OLD_ARGUMENTS, "config", "head_dim", "kwargs"}
_SCALINGS = {"linear": "LinearScaling", "dynamic": "DynamicNTKScaling"}
_SETTINGS = {"dim": "dim", "base": "base", "max_position_embeddings": "max_positions", "scaling_factor": "factor"}
_BARE = "_kvcompat_bare"  # marks a module that the host's constructor could not have built


def install(family: Structure, old: type[RotaryEmbedding] | None) -> None:
    """`old` is what the stock class was like in the tuple convention, if the family was there by then."""
    modeling, stock = family.modeling, family.rotary_class
    if not users_method(stock, "__init__") and {*parameter_names(stock.__init__)} - _KNOWN_ARGUMENTS:
        return
    for name, setting in _SETTINGS.items():
        revive(stock, name, Restored(partial(_setting, setting)))
    for name in ("inv_freq", "max_seq_len_cached", "_set_cos_sin_cache"):
        revive(stock, name, vars(RotaryEmbedding)[name])
    for name in ("cos_cached", "sin_cached"):  # read-only properties in 4.38-4.40, which subclasses cannot fill
        journal.set(stock, name, vars(RotaryEmbedding)[name])
    journal.set(stock, "has_neox_quirks", bool(old and old.has_neox_quirks))
    journal.wrap(stock, "_apply", placement.moving_assigned)
    if not users_method(stock, "__init__"):
        journal.wrap(stock, "__init__", _constructor)

    names = [class_name(family, kind) for kind in _SCALINGS]
    for cls in (stock, *(getattr(modeling, name) for name in names if hasattr(modeling, name))):
        if "forward" in vars(cls) and not users_method(cls, "forward"):
            journal.wrap(cls, "forward", lambda original: _forward(original, old))
    for name in names:
        journal.add(modeling, name, type(name, (stock,), {"__module__": modeling.__name__}))

    _install_apply(modeling, has_tables=old is not None)


def class_name(family: Structure, kind: str) -> str:
    """Of the class that old attention built for this kind of scaling."""
    return family.facts["rotary"].replace("Rotary", _SCALINGS.get(kind, "") + "Rotary")


def _setting(name: str, rotary: Any) -> Any:
    if member_of(rotary, "config") is None:
        raise AttributeError(name)
    return getattr(rope_of(rotary), name)


def _constructor(original: Any) -> Any:
    known = inspect.signature(original).parameters

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        given = named(_OLD_ARGUMENTS, args, kwargs)
        dim = given.get("dim", given.get("head_dim"))  # Falcon's name for it
        config = given.get("config", None if isinstance(dim, int) else dim)
        if config is not None and "config" in known and "dim" not in known:  # the other arguments have gone
            device = args[1] if len(args) > 1 and config is dim else given.get("device")
            rest = {name: value for name, value in kwargs.items() if name not in (*_OLD_ARGUMENTS, "config")}
            original(self, config, **rest, **({"device": device} if "device" in known else {}))
            return
        if not isinstance(dim, int) or config is not None or "head_dim" in known:
            original(self, *args, **kwargs)
            return
        if "dim" in known and given.keys() <= known.keys():
            original(self, *args, **kwargs)
        else:
            nn.Module.__init__(self)
            vars(self).update({_BARE: True, "rope_type": given.get("rope_type")})
            placement.mark(self, given.get("device"))
        settings = given.get("max_position_embeddings", 2048), given.get("base", 10000), given.get("scaling_factor")
        RotaryEmbedding.remember(self, dim, *settings)
        if len(args) > 1:
            kept(self)["second_argument"] = args[1]  # Falcon's has had two meanings
        if not is_altered(self):
            build_users_tables(self)

    return __init__


def _is_old_caller() -> bool:
    """A length means the same to every release that takes one, but the tables that it gets differ."""
    if old_call.get():
        return True
    return not module_called_by_host() and caller_date().is_old


def _stretches_as_before(rotary: Any) -> bool:
    """Positions get the same rows on every release, except under dynamic scaling."""
    call = old_call.get() if member_of(rotary, "rope_type") == "dynamic" else None
    return call is not None and capabilities.resets_dynamic_rope and call.release < history.DYNAMIC_ROPE_RESETS


def _tables_from_rows(forward: Any, rotary: Any, x: torch.Tensor, position_ids: Any = None, seq_len: Any = None) -> Any:
    """Only the host knows how such a family lays out its angles."""
    positions = torch.arange(int(position_ids if seq_len is None else seq_len), device=x.device)[None]
    return tuple(shaped(rotary, rows) for rows in forward(rotary, x, positions))


def _forward(original: Any, old: type[RotaryEmbedding] | None) -> Any:
    parameters = parameter_names(original)
    # What the second argument is. Falcon's took keys up to 4.35.
    takes = "keys" if "key" in parameters else "positions" if "position_ids" in parameters else "length"

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        second = args[1] if len(args) > 1 else kwargs.get("position_ids", kwargs.get("key"))
        if not hasattr(self, _BARE):
            given = "length"
            if isinstance(second, torch.Tensor) and second.dim():
                given = "keys" if second.is_floating_point() and second.dim() == 3 else "positions"
            if given == takes and (
                is_compiling() or not (_stretches_as_before(self) if given == "positions" else _is_old_caller())
            ):
                if "seq_len" in kwargs and "seq_len" not in parameters:  # it was unused, once positions were given
                    del kwargs["seq_len"]
                return original(self, *args, **kwargs)
            if old is None and (given, takes) == ("length", "positions") and not is_altered(self):
                return _tables_from_rows(original, self, *args, **kwargs)
        return (old or RotaryEmbedding).forward(self, *args, **kwargs)

    return forward


def _install_apply(modeling: Any, has_tables: bool) -> None:
    stock = getattr(modeling, _APPLY, None)
    if stock is None and has_tables:
        journal.set(modeling, _APPLY, rope.apply_rotary_pos_emb)
    if stock is None or users_function(stock):
        return
    taken = [*inspect.signature(getattr(stock, "forward", stock)).parameters]
    if isinstance(stock, nn.Module):
        # With `kernels` installed it is a module, which has to stay under its name: unpickling finds its class there.
        def __call__(module: Any, *args: Any, **kwargs: Any) -> Any:
            if len(args) == 4 and not kwargs and not is_tracing():  # as every stock layer calls it, on every step
                return module._call_impl(*args)
            return _Apply(modeling, module._wrapped_call_impl, False, has_tables).call(*args, **kwargs)

        journal.set(type(stock), "__call__", __call__)
    elif taken[:4] == ["q", "k", "cos", "sin"]:
        apply = _Apply(modeling, stock, "position_ids" in taken, has_tables).call

        def rotate(*args: Any, **kwargs: Any) -> Any:
            return (stock if len(args) == 4 and not kwargs else apply)(*args, **kwargs)

        journal.wrap(modeling, _APPLY, lambda _: rotate)


class _Apply(NamedTuple):
    modeling: Any
    stock: Any
    takes_positions: bool
    #: Whether the family once indexed tables, and so rotates as Llama does.
    has_tables: bool

    def call(self, *args: Any, **kwargs: Any) -> Any:
        is_hosts = len(args) < 5 and "position_ids" not in kwargs and "offset" not in kwargs
        return self.stock(*args, **kwargs) if is_hosts else self._with_positions(*args, **kwargs)

    def _with_positions(self, q: Any, k: Any, cos: Any, sin: Any, *args: Any, **kwargs: Any) -> Any:
        positions = args[0] if args else kwargs.get("position_ids", 0)
        if (offset := kwargs.pop("offset", None)) is not None:  # GPT-NeoX-Japanese's
            positions = kwargs["position_ids"] = torch.arange(offset, offset + q.shape[-2], device=q.device)[None]
        if isinstance(positions, torch.Tensor) and cos.dim() != 3:
            rotate_half = getattr(self.modeling, "rotate_half", None)
            if users_function(rotate_half):
                axis = args[1] if args[1:] else kwargs.get("unsqueeze_dim", 1)
                cos, sin = (table.flatten(0, -2)[positions].unsqueeze(axis) for table in (cos, sin))
                return tuple(x * cos + rotate_half(x) * sin for x in (q, k))  # type: ignore[misc]
            if self.has_tables:
                return rope.apply_rotary_pos_emb(q, k, cos, sin, *args, **kwargs)
            cos, sin = (table.flatten(0, -2)[positions] for table in (cos, sin))
        if not self.takes_positions and not isinstance(positions, int):  # it would land in `unsqueeze_dim`
            kwargs.pop("position_ids", None)
            args = args[1:]
        return self.stock(q, k, cos, sin, *args, **kwargs)
