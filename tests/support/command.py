import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests/cli/fixtures"
KVCOMPAT = [sys.executable, "-m", "kvcompat"]


def write(path, text):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text))
    return path


def call(command, stdin="", **environment):
    return subprocess.run(
        list(map(str, command)),
        input=stdin,
        capture_output=True,
        text=True,
        env={**os.environ, **environment},
        timeout=600,
    )


def kvcompat(*arguments, **options):
    return call([*KVCOMPAT, *arguments], **options)
