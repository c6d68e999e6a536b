"""Where a restored rotary module's tensors belong, and in which precision.

They are no buffers, so nothing moves or casts them. The module has two empty buffers instead, which go where they went.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from kvcompat.host.modules import KEPT, kept
from kvcompat.legacy.calls import old_call

_FREQUENCIES, _TABLES = "_like_inv_freq", "_like_cos_cached"
_ASSIGNED = "inv_freq", "cos_cached", "sin_cached"
_USUAL = torch.empty(0, dtype=torch.float32, device="cpu")


class Place(NamedTuple):
    device: torch.device
    #: Float32, unless `model.half()` or the like has rounded them.
    frequency_dtype: torch.dtype
    table_dtype: torch.dtype


def mark(rotary: Any, device: Any = None) -> None:
    """A model that is built on the meta device is loaded next, and needs real tables before that."""
    device = torch.empty(0, device=device).device
    for name, dtype in ((_FREQUENCIES, torch.float32), (_TABLES, torch.get_default_dtype())):
        rotary._buffers[name] = torch.empty(0, dtype=dtype, device="cpu" if device.type == "meta" else device)
        rotary._non_persistent_buffers_set.add(name)


def place_of(rotary: Any) -> Place:
    """Within a call of old code, on the device of that call."""
    buffers, call = rotary._buffers, old_call.get()
    frequencies = next((it for name in (_FREQUENCIES, "inv_freq") if (it := buffers.get(name)) is not None), _USUAL)
    is_neox = getattr(rotary, "has_neox_quirks", False)  # its tables were built in float32 too
    tables = frequencies if is_neox else buffers.get(_TABLES, frequencies)
    return Place(call.device if call else frequencies.device, frequencies.dtype, tables.dtype)


def moving_assigned(original: Callable[..., Any]) -> Callable[..., Any]:
    """For a rotary module's `_apply`: what old code assigned to a buffer became that buffer."""

    def _apply(rotary: Any, convert: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        members = vars(rotary)
        members |= {name: convert(members[name]) for name in _ASSIGNED if torch.is_tensor(members.get(name))}
        return original(rotary, convert, *args, **kwargs)

    return _apply


def noting_moves(original: Callable[..., Any]) -> Callable[..., Any]:
    """For attention's `_apply`. Its weights do not show whether it was cast, or was loaded in their dtype."""

    def _apply(attention: Any, convert: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        original(attention, convert, *args, **kwargs)
        store = vars(attention).get(KEPT, {})
        before = store.get("moved", _USUAL)
        moved = convert(_USUAL.to(before.dtype, copy=True))
        is_meta = moved.is_meta or before.is_meta  # which counts only while the weights are there too
        if is_meta or moved.dtype is not before.dtype:
            kept(attention)["moved"] = torch.empty(0, dtype=moved.dtype, device="meta" if is_meta else "cpu")
        for rotary in store.get("followers", ()):
            follow(rotary, attention)
        return attention

    return _apply


def rotary_for(attention: Any, name: str, build: Callable[[], Any]) -> Any:
    """The rotary module that each attention had before the model took it over. It is no part of the module tree."""
    store = kept(attention)
    if "rotary_emb" in store:  # the model's, which old code has changed
        return store["rotary_emb"]
    if name not in store:
        store[name] = build()
        store.setdefault("followers", []).append(store[name])
    elif old_call.get():
        return store[name]
    return follow(store[name], attention)


def follow(rotary: Any, attention: Any) -> Any:
    moved = kept(attention).get("moved", _USUAL)
    weights = [*attention.parameters()]
    hooks = (vars(part).get("_hf_hook") for part in attention.modules())  # accelerate's, where weights are offloaded
    devices = (
        *(it.device for it in weights if not it.is_meta),
        *(getattr(it, "execution_device", None) for it in hooks),
    )
    device = next((it for it in devices if it is not None), moved.device)
    for name, buffer in rotary._buffers.items():
        if name in (_FREQUENCIES, _TABLES):
            floats = (
                it.dtype for it in weights if name == _TABLES and it.is_floating_point() and it.element_size() > 1
            )
            rotary._buffers[name] = torch.empty(0, dtype=next(floats, moved.dtype), device=device)
        elif buffer is not None and buffer.is_floating_point() and torch.device(device).type != "meta":
            rotary._buffers[name] = buffer.to(device, buffer.dtype if moved is _USUAL else moved.dtype)
    return rotary
