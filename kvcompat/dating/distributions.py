"""The installed distribution that a package belongs to."""

import csv
from functools import lru_cache
from importlib import metadata
from pathlib import Path

from kvcompat.dating.pins import Pin, pin_in


def is_installed(path: Path) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(path.parts)


def distribution_of(top: Path, file: Path) -> metadata.Distribution | None:
    """`top` is the package's folder, or the module itself. A distribution's metadata lies beside that."""
    entry = file.relative_to(top.parent).as_posix()
    return next((it for it, entries in _providers(top) if entries is None or entry in entries), None)


@lru_cache(maxsize=256)
def _providers(top: Path) -> list[tuple[metadata.Distribution, set[str] | None]]:
    """Each with its files there, or with None if the whole package is its own."""
    folders = [*top.parent.glob("*.dist-info"), *top.parent.glob("*.egg-info")]
    found: list[tuple[metadata.Distribution, set[str] | None]] = []
    for folder in sorted(folders, key=lambda it: not it.name.lower().startswith(top.stem.lower())):
        distribution = metadata.PathDistribution(folder)
        if top.stem in (distribution.read_text("top_level.txt") or "").split() and not _is_shared(top):
            return [*found, (distribution, None)]
        rows = (row for row in (distribution.read_text("RECORD") or "").splitlines() if top.name in row)
        if entries := {row[0] for row in csv.reader(rows)}:
            found.append((distribution, entries))
            if f"{top.name}/__init__.py" in entries:
                break
    return found


def _is_shared(top: Path) -> bool:
    """Several distributions may put their packages into one namespace."""
    return top.is_dir() and not (top / "__init__.py").exists()


@lru_cache(maxsize=256)
def pin_of(distribution: metadata.Distribution) -> Pin | None:
    """What it always requires. The requirements of its extras may be those of its own tests."""
    place = f"the metadata of {distribution.name} {distribution.version}"
    required = (line for line in distribution.requires or () if "extra" not in line.partition(";")[2])
    return next(filter(None, (pin_in(line, place) for line in required)), None)
