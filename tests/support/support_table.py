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

✓ gave the right result, "refused" raised a `CompatError`, and ✗ failed. An empty cell does not apply.

To write this page anew, run `scripts/tox`, then `python -m tests.support.support_table .tox/hf*`.

## Published methods

Each ran unchanged on transformers 5.27.1, with a small model, and gave the tokens that it gave on its own release.
Those marked * import `flash_attn`, and ran with a stand-in for it.

| Method | Written for | Families tried |
| --- | --- | --- |
| H2O | 4.30, 4.33 | Llama, OPT, GPT-NeoX |
| StreamingLLM | 4.33 | Llama, GPT-NeoX |
| attention_sinks | 4.34 | Llama, GPT-NeoX |
| TOVA | 4.36 | Llama |
| SnapKV * | 4.37 | Llama |
| Prompt lookup decoding | 4.35 | Llama |
| ChunkLlama * | 4.37 | Llama, Mistral, Mixtral, Qwen2 |
| GemFilter, with its H2O and SnapKV * | 4.43 | Llama 3, Mistral, Phi-3 |
| InfLLM | 4.37 | Llama, Mistral, Qwen2 |
| kvpress 0.1.1, 0.2.10 and 0.3.0 | 4.47 to 4.57 | Llama 3, Qwen3, Gemma 3 |
| LM-Infinite | 4.40 | Llama |
| R-KV | 4.51 | Llama 3, Qwen2, Qwen3 |
| Self-speculative decoding | 4.33 | Llama |
| YaRN | 4.33, 4.36 | Llama, Mistral |

## Families

Every causal language model of transformers {release} that `tests/support/census.py` can build tiny. Each check puts
old code on a padded batch, and compares with the same edit made without kvcompat. A model whose cache holds more than
attention's keys, or whose mask is more than causal, refuses tuple attention and a mask builder of your own.

{census}
## Conventions

Each row is a method from `tests/support/fixtures/`, written for the release shown and recorded there without kvcompat.
On each later release, with `kvcompat.patch`, it has to give the recorded tokens and scores, at one token a step.
Tuple attention is run on a padded batch. The other rows also run beam search, attention weights and eviction. Mistral,
Qwen2 and Phi-3 came after 4.33, so their tuple rows use Llama's weights and recording.
[What changed when](history.md#conventions) describes the conventions.

{conventions}"""


def release_in(environment):
    ask = "from importlib.metadata import version; print(version('transformers'))"
    python = Path(environment, "bin", "python")
    return Version(subprocess.run([python, "-c", ask], capture_output=True, text=True, check=True).stdout.strip())


def results(environment, tests, name):
    """Whether each test passed, by the parts of the property that it has recorded under this name."""
    python = Path(environment).absolute() / "bin" / "python"
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder) / "report.xml"
        subprocess.run(
            [python, "-m", "pytest", "-q", "-o", "junit_family=legacy", f"--junitxml={report}", tests], cwd=ROOT
        )
        cases = ElementTree.parse(report).iter("testcase")
    passed = {}
    for case in cases:
        if (row := case.find(f"properties/property[@name='{name}']")) is not None:
            passed[tuple(row.get("value").split("/"))] = all(child.tag == "properties" for child in case)
        elif case.find("skipped") is None:
            raise SystemExit(f"{case.get('name')} recorded nothing in {environment}.")
    return passed


def markdown(lines):
    return "".join(f"| {' | '.join(line)} |\n" for line in (lines[0], ["---"] * len(lines[0]), *lines[1:]))


def census_table(passed):
    rows = defaultdict(dict)
    for (family, check, outcome), has_passed in passed.items():
        rows[family][check] = {"passed": "✓", "refused": "refused", "": ""}[outcome] if has_passed else "✗"
    checks = list(next(iter(rows.values())))
    titles = ["Family", *(check.replace("_", " ").capitalize() for check in checks)]
    return markdown([titles, *([family, *map(cells.get, checks)] for family, cells in sorted(rows.items()))])


def table(by_release):
    releases, rows = sorted(by_release), defaultdict(dict)
    for release in reversed(releases):
        for row, has_passed in by_release[release].items():
            rows[row][release] = "✓" if has_passed else "✗"
    lines = [["Family", "Convention", "Written for", *(f"{it.major}.{it.minor}" for it in releases)]]
    for row in sorted(rows, key=lambda row: list(FAMILIES).index(row[2])):
        convention, written_for, family = row
        lines.append([FAMILIES[family], convention, written_for, *(rows[row].get(release, "") for release in releases)])
    return markdown(lines)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        raise SystemExit(__doc__)
    environments = {release_in(environment): environment for environment in sys.argv[1:]}
    conventions = "tests/bridge/test_conventions.py::test_support"
    page = INTRODUCTION.format(
        release=max(environments),
        census=census_table(
            results(environments[max(environments)], "tests/census/test_families.py::test_family", "census")
        ),
        conventions=table({release: results(it, conventions, "support") for release, it in environments.items()}),
    )
    (ROOT / "docs" / "support.md").write_text(page, encoding="utf-8")
