"""The installed distribution that a package belongs to."""

import csv
from functools import lru_cache
from importlib import metadata
from pathlib import Path

from kvcompat.dating.pins import Pin, pin_in


def is_installed(path: Path) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(path.parts)


@lru_cache(maxsize=256)
def distribution_of(top: Path, file: Path) -> metadata.Distribution | None:
    """`top` is the package's folder, or the module itself. A distribution's metadata lies beside that."""
    folders = [*top.parent.glob("*.dist-info"), *top.parent.glob("*.egg-info")]
    entry = file.relative_to(top.parent).as_posix()
    for folder in sorted(folders, key=lambda it: not it.name.lower().startswith(top.stem.lower())):
        distribution = metadata.PathDistribution(folder)
        record = distribution.read_text("RECORD") or ""
        if entry in record and entry in (row[0] for row in csv.reader(record.splitlines()) if row):
            return distribution
        if top.stem in (distribution.read_text("top_level.txt") or "").split() and not _is_shared(top):
            return distribution
    return None


def _is_shared(top: Path) -> bool:
    """Several distributions may put their packages into one namespace."""
    return top.is_dir() and not (top / "__init__.py").exists()


def pin_of(distribution: metadata.Distribution) -> Pin | None:
    """What it always requires. The requirements of its extras may be those of its own tests."""
    place = f"the metadata of {distribution.name} {distribution.version}"
    required = (line for line in distribution.requires or () if "extra" not in line.partition(";")[2])
    return next(filter(None, (pin_in(line, place) for line in required)), None)
