"""Write kvcompat/history/families.txt by reading the modeling files of the last patch of every supported release.

    python scripts/family_history.py FOLDER

The wheels are downloaded to FOLDER unless they are there already.
"""

import re
import sys
import zipfile
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from wheels import releases, wheel

from kvcompat.history.families import PATH, Facts
from kvcompat.history.outline import facts
from kvcompat.history.releases import Release, spell

MODELING = re.compile(r"transformers/models/(\w+)/modeling_\1\.py")


def read(folder: Path, release: Release) -> dict[str, Facts]:
    with zipfile.ZipFile(wheel(release, folder)) as archive:
        files = filter(None, map(MODELING.fullmatch, archive.namelist()))
        return {file[1]: found for file in files if (found := facts.read(archive.read(file[0])))}


def changes(before: Facts, after: Facts) -> list[str]:
    changed = (f"{key}={value}".rstrip("=") for key, value in after.items() if before.get(key) != value)
    return sorted(changed) + sorted(f"-{key}" for key in before.keys() - after.keys())


def table(history: dict[Release, dict[str, Facts]]) -> str:
    rows: dict[str, list[str]] = defaultdict(list)
    latest: dict[str, Facts] = {}
    for release, families in history.items():
        for name, found in families.items():
            if row := changes(latest.get(name, {}), found):
                rows[name].append(" ".join([spell(release), *row]))
            latest[name] = found
    lines = [line for name in sorted(rows) for line in (f"[{name}]", *rows[name])]
    return "\n".join([f"# Written by scripts/{Path(__file__).name}; families.py describes the format.", *lines, ""])


if __name__ == "__main__":
    with ProcessPoolExecutor() as pool:
        history = dict(zip(releases(), pool.map(partial(read, Path(sys.argv[1])), releases()), strict=True))
    PATH.write_text(table(history), encoding="utf-8")
