"""The old rotary modules: `forward(x, seq_len)` returns tables.

Their tensors are no buffers, because 5.x `from_pretrained` leaves those uninitialised. The methods also serve
transformers' own rotary classes, so they keep their state in `kept` and assume little about `self`.
"""

import inspect
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
from torch import nn

from kvcompat import history
from kvcompat.dating.callers import caller_date
from kvcompat.dating.dates import Date
from kvcompat.dating.origin import users_method
from kvcompat.history.releases import NEVER, OLDEST, Release
from kvcompat.host.modules import kept, member_of
from kvcompat.legacy.attributes import Restored
from kvcompat.legacy.calls import old_call
from kvcompat.legacy.placement import mark, moving_assigned, place_of
from kvcompat.ops.rotary import Rope, Tables, is_altered, rope_of

#: The frequencies that a module was last seen with, their count of writes, and the verdict on them.
_retuned: WeakKeyDictionary[Any, tuple[Any, int, bool]] = WeakKeyDictionary()


def _release(rotary: Any) -> Release:
    call = old_call.get()
    return call.release if call else getattr(rotary, "written_for", None) or _first_possible(caller_date())


def _first_possible(date: Date) -> Release:
    """Code that uses these modules is old, even if its date does not show it."""
    return date.first if date.may_be_before(NEVER) else OLDEST


def shaped(rotary: Any, table: torch.Tensor) -> torch.Tensor:
    table = table.flatten(0, -2)
    return table if _release(rotary) >= history.FLAT_TABLES else table[None, None]


def _shared_table(rotary: Any, length: int, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    rope = rope_of(rotary)
    if rope.kind == "dynamic":  # its base follows the longest sequence so far, and never comes back down
        length = vars(rotary)["max_seq_len_cached"] = max(length, rotary.max_seq_len_cached)
    table = kept(rotary)["table"] = rope.table(length, device, dtype)
    return table


def _cached(rotary: Any, which: int) -> torch.Tensor:
    device, _, dtype = place_of(rotary)
    if old_call.get():
        return shaped(rotary, _shared_table(rotary, rotary.max_seq_len_cached, device, dtype)[which])
    store = kept(rotary)
    lent = store.get("lent_tables")  # old code may write into them, and must not reach the shared ones
    if lent is None or (not lent._version and (lent.device, lent.dtype) != (device, dtype)):
        with torch.inference_mode(False):
            both = rope_of(rotary).compute(rotary.max_seq_len_cached)
            store["lent_tables"] = torch.stack([shaped(rotary, table) for table in both]).to(device, dtype)
    return shaped(rotary, store["lent_tables"][which])


@torch.inference_mode(False)
def _lend_frequencies(rotary: Any) -> torch.Tensor:
    """The same tensor until the module is moved, since old code may write into it."""
    store, (device, dtype, _) = kept(rotary), place_of(rotary)
    if "lent" not in store or (store["lent"][0].is_meta and device.type != "meta"):
        frequencies = rope_of(rotary).frequencies()[0]
        store["lent"] = frequencies, frequencies.clone()
    store["lent"] = tuple(it.to(device, dtype) for it in store["lent"])
    return store["lent"][0]


def own_frequencies(rotary: Any) -> torch.Tensor | None:
    """Those that the module holds, or that old code has written. None if they are just what its settings give."""
    held, lent = member_of(rotary, "inv_freq"), kept(rotary).get("lent")
    return lent[0] if held is None and lent and not lent[0].is_meta and not torch.equal(*lent) else held


def _rebuild(rotary: Any, length: int, device: Any, dtype: torch.dtype) -> None:
    arguments = {"seq_len": length, "device": device, "dtype": dtype}
    if "dtype" not in inspect.signature(rotary._set_cos_sin_cache).parameters:  # GPT-NeoX's took none
        del arguments["dtype"]
    rotary._set_cos_sin_cache(**arguments)


def build_users_tables(rotary: Any) -> None:
    """The old constructors ended by calling `_set_cos_sin_cache`, which subclasses override."""
    if users_method(type(rotary), "_set_cos_sin_cache"):
        _rebuild(rotary, rotary.max_position_embeddings, place_of(rotary).device, torch.get_default_dtype())


def is_retuned(rotary: Any) -> bool:
    """Whether old code has given one of transformers' own modules other frequencies than its config's."""
    now = member_of(rotary, "inv_freq")
    if now is None or now.is_meta or member_of(rotary, "config") is None or (rope := rope_of(rotary)).depends_on_length:
        return False
    writes = 0 if now.is_inference() else now._version
    known = _retuned.get(rotary)
    if known is None or known[0]() is not now or known[1] != writes:  # comparing would wait for the device
        first = rope.frequencies()[0] / (rope.factor if rope.kind == "linear" else 1)
        is_same = first.shape == now.shape and torch.allclose(now.cpu().float(), first, rtol=1e-2, atol=1e-6)
        known = _retuned[rotary] = ref(now), writes, not is_same
    return known[2]


class RotaryEmbedding(nn.Module):
    """Tables are `[1, 1, seq_len, dim]` for code written up to 4.34, and `[seq_len, dim]` after it."""

    #: Decides the shape where no bridged call does.
    written_for: Release | None = None
    #: GPT-NeoX returned float32 tables in most releases, and up to 4.34 whole ones, whatever was asked for.
    has_neox_quirks = False

    inv_freq = Restored(_lend_frequencies)
    max_seq_len_cached = Restored(lambda rotary: rope_of(rotary).first_length)
    cos_cached = Restored(lambda rotary: _cached(rotary, 0))
    sin_cached = Restored(lambda rotary: _cached(rotary, 1))

    _apply = moving_assigned(nn.Module._apply)

    def __init__(
        self,
        dim: int,
        max_position_embeddings: int = 2048,
        base: float = 10000,
        device: Any = None,
        scaling_factor: float | None = None,
    ) -> None:
        nn.Module.__init__(self)
        mark(self, device)
        self.remember(dim, max_position_embeddings, base, scaling_factor)
        build_users_tables(self)

    def remember(self, dim: int, max_positions: int, base: float, scaling_factor: float | None) -> None:
        vars(self).update(dim=dim, max_position_embeddings=max_positions, base=base)
        if scaling_factor is not None:  # a subclass may have set it already
            vars(self)["scaling_factor"] = scaling_factor
        vars(self).setdefault("scaling_factor", 1.0)
        rope_of(self)

    @classmethod
    def from_config(cls, config: Any, rope: Rope | None = None) -> "RotaryEmbedding":
        rope = rope or Rope.from_config(config)
        rotary = cls(rope.dim, rope.max_positions, rope.base, scaling_factor=rope.factor)
        rotary.config, kept(rotary)["rope"] = config, rope
        return rotary

    def _set_cos_sin_cache(self, seq_len: int, device: Any = None, dtype: torch.dtype = torch.float32) -> None:
        rope, frequencies = rope_of(self), own_frequencies(self)
        if rope.kind == "dynamic" and seq_len > rope.max_positions:
            rope, frequencies = replace(rope, base=member_of(self, "base") or rope.base), None
        for name, table in zip(("cos_cached", "sin_cached"), rope.compute(seq_len, frequencies), strict=True):
            self._buffers.pop(name, None)
            vars(self)[name] = shaped(self, table.to(device, dtype))
        vars(self)["max_seq_len_cached"] = seq_len

    def forward(self, x: torch.Tensor, position_ids: Any = None, seq_len: int | None = None) -> Tables:
        """`(x, seq_len)` gives tables, and `(x, position_ids)` gives their rows."""
        if torch.is_tensor(position_ids) and position_ids.dim() == 2:
            return _rows(self, x, position_ids)
        length = int(position_ids if seq_len is None else seq_len)
        call, rope = old_call.get(), rope_of(self)
        if call is None or rope.kind == "dynamic" or is_altered(self):
            return _first_rows(self, x, length)
        key = type(self), rope, length, x.dtype, x.device
        if key not in call.memo:
            call.memo[key] = _first_rows(self, x, length)
        return call.memo[key]


def _rows(rotary: Any, x: torch.Tensor, positions: torch.Tensor) -> Tables:
    if is_altered(rotary):
        cos, sin = tables(rotary, x, int(positions.max()) + 1)
        return cos[positions], sin[positions]
    rope = rope_of(rotary)
    length = int(positions.max()) + 1 if rope.depends_on_length else 0
    if rope.kind == "dynamic":
        length = vars(rotary)["max_seq_len_cached"] = _stretched_for(rotary, length)
    frequencies, call = None if rope.depends_on_length else member_of(rotary, "inv_freq"), old_call.get()
    amplitude = 1.0
    if frequencies is None:
        frequencies, amplitude = rope.frequencies_on(positions.device, length)
        if "lent" in kept(rotary) and not rope.depends_on_length:  # asking whether they were written would wait
            frequencies = rotary.inv_freq
        if call and member_of(rotary, "config") is not None:
            frequencies = frequencies.to(call.frequency_dtype)
    cos, sin = (rope.rows(positions, length, frequencies) * amplitude).to(x.dtype)
    return cos, sin


def _stretched_for(rotary: Any, length: int) -> int:
    """The length that dynamic scaling takes its frequencies from, once it is given positions."""
    trained, last = rope_of(rotary).max_positions, rotary.max_seq_len_cached
    if _release(rotary) < history.TABLES_FROM_POSITIONS:
        return max(length, last)
    if _release(rotary) < history.DYNAMIC_ROPE_RESETS:
        return length if length > trained else last
    return length if length < trained else max(length, last)


def _first_rows(rotary: Any, x: torch.Tensor, length: int) -> Tables:
    release, is_neox = _release(rotary), getattr(rotary, "has_neox_quirks", False)
    is_cast = not is_neox or release in history.NEOX_CASTS_TABLES
    cos, sin = tables(rotary, x, length, x.dtype if is_cast else torch.float32)
    if not is_neox or release >= history.FLAT_TABLES:
        cos, sin = cos[:length], sin[:length]
    return shaped(rotary, cos), shaped(rotary, sin)


def tables(rotary: Any, x: torch.Tensor, length: int, dtype: torch.dtype | None = None) -> Tables:
    """2-D tables of at least `length` rows, on the device of `x`."""
    dtype = dtype or x.dtype
    if not is_altered(rotary):
        table = _shared_table(rotary, length, x.device, dtype)
        return table[0], table[1]
    if length > rotary.max_seq_len_cached:
        _rebuild(rotary, length, x.device, dtype)
    return rotary.cos_cached.flatten(0, -2).to(x.device, dtype), rotary.sin_cached.flatten(0, -2).to(x.device, dtype)
