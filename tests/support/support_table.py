"""Write docs/support.md from test results: `python -m tests.support.support_table ENVIRONMENT...`.

Each argument is a virtual environment with one release of transformers, such as `.tox/hf*`.
"""

import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from xml.etree import ElementTree

from packaging.version import Version

ROOT = Path(__file__).parents[2]
FAMILIES = {
    "llama": "Llama",
    "mistral": "Mistral",
    "qwen2": "Qwen2",
    "phi3": "Phi-3",
    "gpt_neox": "GPT-NeoX",
    "opt": "OPT",
    "gpt2": "GPT-2",
    "falcon": "Falcon",
}
INTRODUCTION = """\
# Support

Each row is a method from `tests/support/fixtures/`, written for the release shown and recorded there without kvcompat.
On each later release, with `kvcompat.patch`, it has to give the recorded tokens and scores, at one token a step.
Tuple attention is run on a padded batch. The other rows also run beam search, attention weights and eviction. Mistral,
Qwen2 and Phi-3 came after 4.33, so their tuple rows use Llama's weights and recording.

✓ passed, ✗ failed, and an empty cell means that the release is older than the code or the family.
[bridge.md](bridge.md#conventions) describes the conventions.

To write this page anew, run `scripts/tox`, then `python -m tests.support.support_table .tox/hf*`.

"""


def results(environment):
    """The host, and whether each (convention, written for, family) passed."""
    python = Path(environment).absolute() / "bin" / "python"
    ask = "from importlib.metadata import version; print(version('transformers'))"
    release = subprocess.run([python, "-c", ask], capture_output=True, text=True, check=True).stdout.strip()
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder) / "report.xml"
        options = ["-q", "-o", "junit_family=legacy", f"--junitxml={report}"]
        subprocess.run([python, "-m", "pytest", *options, "tests/bridge/test_conventions.py::test_support"], cwd=ROOT)
        cases = ElementTree.parse(report).iter("testcase")
    passed = {}
    for case in cases:
        row = case.find("properties/property[@name='support']")
        if row is None:
            raise SystemExit(f"The tests did not start on transformers {release}.")
        passed[tuple(row.get("value").split("/"))] = all(child.tag == "properties" for child in case)
    return Version(release), passed


def table(by_release):
    releases, rows = sorted(by_release), defaultdict(dict)
    for release in reversed(releases):
        for row, has_passed in by_release[release].items():
            rows[row][release] = "✓" if has_passed else "✗"
    lines = [["Family", "Convention", "Written for", *(f"{it.major}.{it.minor}" for it in releases)]]
    lines.append(["---"] * len(lines[0]))
    for row in sorted(rows, key=lambda row: list(FAMILIES).index(row[2])):
        convention, written_for, family = row
        lines.append([FAMILIES[family], convention, written_for, *(rows[row].get(release, "") for release in releases)])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        raise SystemExit(__doc__)
    (ROOT / "docs" / "support.md").write_text(INTRODUCTION + table(dict(map(results, sys.argv[1:]))), encoding="utf-8")
