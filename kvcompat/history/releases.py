"""Releases of transformers, as (major, minor)."""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from packaging.version import InvalidVersion, Version

from kvcompat.errors import CompatError

Release = tuple[int, int]

OLDEST: Release = (4, 33)
NEWEST: Release = (5, 27)
NEVER: Release = (99, 0)
#: The last minor release of each major one that has ended.
LAST_MINOR = {2: 11, 3: 5, 4: 57}


@dataclass(frozen=True)
class Period:
    """The releases from `first` up to, but not including, `end`."""

    first: Release
    end: Release

    def __contains__(self, release: Release | None) -> bool:
        return release is not None and self.first <= release < self.end


class Lifetime(NamedTuple):
    """The first and the last release that had something."""

    first: Release = OLDEST
    last: Release = NEVER


ALWAYS = Lifetime()


@cache
def parse(version: str) -> Release:
    try:
        parsed = Version(version)
    except InvalidVersion:
        raise CompatError(f'{version!r} is not a transformers release. Name one, such as "4.33".') from None
    return parsed.major, parsed.minor


def spell(release: Release) -> str:
    return f"{release[0]}.{release[1]}"


def before(release: Release) -> Release:
    major, minor = release
    return NEVER if release == NEVER else (major, minor - 1) if minor else (major - 1, LAST_MINOR.get(major - 1, 0))


def exists(release: Release, host: Release) -> bool:
    return min(LAST_MINOR) <= release[0] and release <= max(NEWEST, host) and release[1] <= LAST_MINOR.get(*release)
