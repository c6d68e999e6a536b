"""Run Python with the arguments given, on another Python and torch. Those come from conda-forge, built for the CPU.

python scripts/on_platform.py FOLDER PYTHON TORCH TRANSFORMERS ARGUMENT...
"""

import shutil
import subprocess
import sys
from pathlib import Path

PACKAGES = "accelerate", "einops", "hypothesis", "libcst", "pathspec", "psutil", "pytest", "termcolor", "tomli"

folder, python, torch, transformers, *arguments = sys.argv[1:]
interpreter, stamp = Path(folder, "bin", "python"), Path(folder, "complete")
numpy = "numpy<2" if torch.startswith(("2.1.", "2.2.")) else "numpy"  # those were built against NumPy 1
from_conda = f"python={python}", f"pytorch={torch}=cpu*", numpy, "pip"
from_pip = f"transformers=={transformers}", *PACKAGES
wanted = " ".join((*from_conda, *from_pip))
if not stamp.exists() or stamp.read_text() != wanted:
    shutil.rmtree(folder, ignore_errors=True)
    options = "--quiet", "--yes", "--prefix", folder, "--override-channels", "--channel", "conda-forge"
    subprocess.run(["micromamba", "create", *options, *from_conda], check=True)
    subprocess.run([interpreter, "-I", "-m", "pip", "install", "--quiet", "--no-compile", *from_pip], check=True)
    stamp.write_text(wanted)
sys.exit(subprocess.run([interpreter, *arguments]).returncode)
