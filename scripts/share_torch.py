"""Give the running tox environment the one torch install that all of them share, making it if it is missing."""

import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

TORCH = "2.13.0"

shared = Path(sys.prefix).parent / f".torch-{TORCH}-{sys.implementation.cache_tag}"
if not shared.exists():
    # Installed aside and then renamed, so that an interrupted install is never taken for a whole one.
    with tempfile.TemporaryDirectory(dir=shared.parent) as scratch:
        draft = Path(scratch, "site")
        subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--target", draft, f"torch=={TORCH}"], check=True)
        draft.rename(shared)
Path(sysconfig.get_path("purelib"), "shared_torch.pth").write_text(f"{shared}\n")
