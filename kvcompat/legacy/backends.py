"""The attention subclasses for each backend, which existed from 4.34 to 4.47."""

from typing import Any

from kvcompat.legacy.caller import called_by_old_code
from kvcompat.legacy.journal import journal

SUFFIXES = {"flash_attention_2": "FlashAttention2", "sdpa": "SdpaAttention"}
RESTORED = "_kvcompat_restored"
_KNOWS_BACKENDS = "Sdpa|FlashAttention2"


class _AlsoNamed(str):
    """A subclass's name. Code from before the subclasses finds attention by the name of their base, and still does."""

    base: str
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        return str(self) == other or (other == self.base and called_by_old_code(_KNOWS_BACKENDS))

    def __ne__(self, other: object) -> bool:
        return str(self) != other and not (other == self.base and called_by_old_code(_KNOWS_BACKENDS))

    def __contains__(self, other: Any) -> bool:
        return other in str(self) or (other == self.base and called_by_old_code(_KNOWS_BACKENDS))

    def __reduce__(self) -> Any:
        return str, (str(self),)


def registry_name(prefix: str) -> str:
    return {"GPTNeoX": "GPT_NEOX"}.get(prefix, prefix.upper()) + "_ATTENTION_CLASSES"


def subclasses(modeling: Any, prefix: str) -> dict[str, Any]:
    found = {backend: getattr(modeling, prefix + suffix, None) for backend, suffix in SUFFIXES.items()}
    return {backend: cls for backend, cls in found.items() if isinstance(cls, type)}


def restore(modeling: Any, prefix: str, attention_class: type) -> None:
    for cls in subclasses(modeling, prefix).values():
        _answer_to(cls, attention_class.__name__)
    for suffix in SUFFIXES.values():
        members = {"__module__": modeling.__name__, RESTORED: True}
        journal.add(modeling, prefix + suffix, type(prefix + suffix, (attention_class,), members))
    journal.add(modeling, registry_name(prefix), {"eager": attention_class, **subclasses(modeling, prefix)})


def _answer_to(cls: type, base: str) -> None:
    name, alias = cls.__name__, _AlsoNamed(cls.__name__)
    alias.base = base
    cls.__name__ = alias
    journal.on_undo(lambda: setattr(cls, "__name__", name))
