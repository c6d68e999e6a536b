"""The tox environments that cannot run with this Python on this machine: each with its reason, or as one pattern."""

import platform
import re
import shutil
import sys

PYTHON = sys.version_info[:2]
NO_WHEEL = f"its tokenizers has no wheel for Python {platform.python_version()}"
NEEDS_311 = "its transformers needs Python 3.11 or later"
HAS_CONDA_BUILDS = sys.platform == "linux" and platform.machine() == "x86_64"

#: Whether they are left out, which, and why.
RULES = [
    (PYTHON > (3, 11), "hf4.33.0", NO_WHEEL),
    (PYTHON > (3, 12), "hf4.40.2 hf4.44.2 downstream", NO_WHEEL),
    (PYTHON > (3, 13), "hf4.37.2 hf4.38.2", NO_WHEEL),
    (PYTHON < (3, 11), "hf5.23.0 hf5.27.1 future devices cli downstream", NEEDS_311),
    (
        not (HAS_CONDA_BUILDS and shutil.which("micromamba")),
        "lowest-platform newest-python newest-torch",
        "it needs micromamba, on Linux for x86-64",
    ),
]

left_out = {name: reason for applies, names, reason in RULES if applies for name in names.split()}
if sys.argv[1:] == ["--pattern"]:
    print(f"^({'|'.join(map(re.escape, left_out))})$")
else:
    for name, reason in left_out.items():
        print(f"Left out {name}: {reason}.")
