"""What the user has said with `written_for`."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from kvcompat.errors import CompatError
from kvcompat.history.releases import NEWEST, OLDEST, Release, exists, parse, spell

WrittenFor = str | Mapping[str, str] | None


def release_named(written_for: Any, host: Release = NEWEST, subject: str = "written_for") -> Release:
    if not isinstance(written_for, str):  # 4.40 as a number is 4.4
        raise CompatError(f'{subject} takes a string, such as "4.33", not {written_for!r}.')
    if not exists(release := parse(written_for), host):
        raise CompatError(
            f"{subject} names {written_for!r}, which is not a transformers release that kvcompat knows. Name one up to "
            f'{spell(max(NEWEST, host))}, such as "4.33".'
        )
    return max(release, OLDEST)


@dataclass(frozen=True)
class Statements:
    #: For every module that can have run on it.
    plain: Release | None = None
    #: By import name.
    named: Mapping[str, Release] = field(default_factory=dict)

    def adding(self, written_for: WrittenFor, host: Release = NEWEST) -> "Statements":
        if written_for is None:
            return self
        if not isinstance(written_for, Mapping):
            return replace(self, plain=release_named(written_for, host))
        for name in written_for:
            if not isinstance(name, str) or not all(part.isidentifier() for part in name.split(".")):
                raise CompatError(f'The keys of written_for are import names, such as "llava.model", not {name!r}.')
        added = {name: release_named(it, host, f"written_for[{name!r}]") for name, it in written_for.items()}
        return replace(self, named={**self.named, **added})

    def entry_for(self, module: str) -> str | None:
        """The longest name that is the module's own, or that of a package around it."""
        return max((name for name in self.named if f"{module}.".startswith(f"{name}.")), key=len, default=None)
