"""The wheels of the releases that the tables in kvcompat/history are read from."""

import subprocess
import sys
from pathlib import Path

from kvcompat.history.releases import LAST_MINOR, NEWEST, OLDEST, Release, spell


def releases() -> list[Release]:
    return [(4, minor) for minor in range(OLDEST[1], LAST_MINOR[4] + 1)] + [
        (5, minor) for minor in range(NEWEST[1] + 1)
    ]


def wheel(release: Release, folder: Path) -> Path:
    pattern = f"transformers-{spell(release)}.*.whl"
    if not any(folder.glob(pattern)):
        download = "download", "--quiet", "--no-deps", "--dest", str(folder), f"transformers=={spell(release)}.*"
        subprocess.run([sys.executable, "-m", "pip", *download], check=True)
    return next(folder.glob(pattern))
