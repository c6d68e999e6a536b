"""Releases of transformers, as (major, minor)."""

from dataclasses import dataclass

from packaging.version import InvalidVersion, Version

from kvcompat.errors import CompatError

Release = tuple[int, int]

OLDEST: Release = (4, 33)
NEWEST: Release = (5, 27)
NEVER: Release = (99, 0)


@dataclass(frozen=True)
class Period:
    """The releases from `first` up to, but not including, `end`."""

    first: Release
    end: Release

    def __contains__(self, release: Release | None) -> bool:
        return release is not None and self.first <= release < self.end


def parse(version: str) -> Release:
    if not isinstance(version, str):  # 4.40 as a number is 4.4
        raise CompatError(f'written_for takes a string, such as "4.33", not {version!r}.')
    try:
        parsed = Version(version)
    except InvalidVersion:
        raise CompatError(f'{version!r} is not a transformers release. Name one, such as "4.33".') from None
    return parsed.major, parsed.minor


def spell(release: Release) -> str:
    return f"{release[0]}.{release[1]}"


def before(release: Release) -> Release:
    return (4, 57) if release == (5, 0) else NEVER if release == NEVER else (release[0], release[1] - 1)
