"""Install the old releases that tests/downstream reads, each in its own folder under the one given."""

import subprocess
import sys
from pathlib import Path

# The first is run, so it needs the dependencies of its day. The others are only read.
RELEASES = {
    "4.34.0": ["accelerate==0.23.0", "huggingface-hub==0.17.3", "tokenizers==0.14.1"],
    "4.41.2": [],
    "4.47.1": [],
    "4.57.6": [],
    "5.8.0": [],
}

for release, companions in RELEASES.items():
    if not (folder := Path(sys.argv[1], release)).exists():
        options = "--quiet", "--no-compile", "--no-deps", "--target", folder
        subprocess.run(
            [sys.executable, "-m", "pip", "install", *options, f"transformers=={release}", *companions], check=True
        )
