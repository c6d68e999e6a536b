"""The attention subclasses for each backend, which existed from 4.34 to 4.47."""

import sys
from typing import Any

from kvcompat import history
from kvcompat.dating.origin import is_users_class, users_function
from kvcompat.host import capabilities
from kvcompat.host.modules import backend_of
from kvcompat.legacy.attributes import revive
from kvcompat.legacy.calls import date_asking
from kvcompat.patching import journal

SUFFIXES = {"flash_attention_2": "FlashAttention2", "sdpa": "SdpaAttention"}
RESTORED = "_kvcompat_restored"


class _AlsoNamed(str):
    """A subclass's name. Code from before the subclasses finds attention by the name of their base, and still does.

    No plain string can serve: old code compares with the base's name and later code with the subclass's, in one
    process, and either would silently find nothing. So the comparison has to ask who is making it.
    """

    base: str
    __hash__ = str.__hash__

    def _stands_for(self, other: object) -> bool:
        if other != self.base:
            return False
        frame, change = sys._getframe(2), history.BACKEND_CLASSES.first
        date = date_asking(frame)
        # Undated code that does not look for the subclass too would find no attention at all.
        return date.is_before(change) or (date.may_be_before(change) and str(self) not in frame.f_code.co_consts)

    def __eq__(self, other: object) -> bool:
        return str(self) == other or self._stands_for(other)

    def __ne__(self, other: object) -> bool:
        return str(self) != other and not self._stands_for(other)

    def __contains__(self, other: Any) -> bool:
        return other in str(self) or self._stands_for(other)

    def __reduce__(self) -> Any:
        return str, (str(self),)


class Registry(dict[str, type]):
    """A restored `LLAMA_ATTENTION_CLASSES`, which the host's layers do not look at."""


class _Backend(type):
    """Stock attention counts as an instance of the class for the backend that its config names."""

    def __instancecheck__(cls, module: Any) -> bool:
        backend = vars(cls).get(RESTORED)
        if backend and type(module) is cls.__base__ and backend_of(getattr(module, "config", None)) == backend:
            return True
        return super().__instancecheck__(module)


def active_class(modeling: Any, prefix: str, config: Any) -> Any:
    """The restored class for this config's backend, or None."""
    suffix = SUFFIXES.get(backend_of(config))
    cls = vars(modeling).get(prefix + suffix) if suffix else None
    return cls if cls is not None and RESTORED in vars(cls) else None


def is_patched(cls: type) -> bool:
    return any(users_function(member) for member in vars(cls).values() if callable(member))


def deactivate(module: Any) -> None:
    if RESTORED in vars(type(module)) and not is_patched(type(module)):
        module.__class__ = type(module).__base__


def _flash_attention_forward(
    self: Any,
    query_states: Any,
    key_states: Any,
    value_states: Any,
    attention_mask: Any,
    query_length: int,
    dropout: float = 0.0,
    softmax_scale: float | None = None,
    use_sliding_windows: bool = False,
) -> Any:
    """A method up to 4.42, and a function since."""
    from transformers.modeling_flash_attention_utils import _flash_attention_forward as attend

    states = query_states, key_states, value_states, attention_mask, query_length
    window = self.config.sliding_window if use_sliding_windows else None
    return attend(*states, is_causal=True, dropout=dropout, softmax_scale=softmax_scale, sliding_window=window)


def registry_name(prefix: str) -> str:
    return {"GPTNeoX": "GPT_NEOX"}.get(prefix, prefix.upper()) + "_ATTENTION_CLASSES"


def subclasses(modeling: Any, prefix: str) -> dict[str, Any]:
    found = {backend: getattr(modeling, prefix + suffix, None) for backend, suffix in SUFFIXES.items()}
    return {backend: cls for backend, cls in found.items() if isinstance(cls, type)}


def install(modeling: Any, prefix: str, attention_class: type) -> None:
    for backend, suffix in SUFFIXES.items():
        members = {"__module__": modeling.__name__, RESTORED: backend}
        journal.add(modeling, prefix + suffix, _Backend(prefix + suffix, (attention_class,), members))
    for cls in subclasses(modeling, prefix).values():
        if not is_users_class(cls):
            _answer_to(cls, attention_class.__name__)
    journal.add(modeling, registry_name(prefix), Registry(eager=attention_class, **subclasses(modeling, prefix)))
    if capabilities.has_flash_function:
        revive(attention_class, "_flash_attention_forward", _flash_attention_forward)
        revive(attention_class, "_flash_attn_uses_top_left_mask", False)


def _answer_to(cls: type, base: str) -> None:
    name, alias = cls.__name__, _AlsoNamed(cls.__name__)
    alias.base = base
    cls.__name__ = alias
    journal.on_undo(lambda: setattr(cls, "__name__", name))
