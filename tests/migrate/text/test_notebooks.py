import json

import pytest


def notebook(*sources, **layout):
    output = {"output_type": "stream", "name": "stdout", "text": ['"source": é\n']}
    cells = [{"cell_type": "markdown", "metadata": {}, "source": ["past[0][0].shape[2]"]}]
    cells += [{"cell_type": "code", "metadata": {}, "outputs": [output], "source": s.splitlines(True)} for s in sources]
    return json.dumps({"cells": cells, "metadata": {}, "nbformat": 4, "nbformat_minor": 5}, **layout) + "\n"


SETUP = "%load_ext autoreload\n!pip install \\\n  transformers\nimport transformers"
SHELL = "%%bash\necho past[0][0] ("
USE = "%%time\npast = model(ids).past_key_values\nif past:\n    files = !ls\n    k, v = past[0]\nmodel?"


@pytest.mark.parametrize("layout", [{"indent": 1, "ensure_ascii": False}, {"indent": 2}, {}])
def test_only_the_changed_code_changes(project, command, layout):
    root = project({"n.ipynb": notebook(SETUP, SHELL, "", USE, **layout)})
    assert command(".").status == 0
    after = (f"{SETUP}\nfrom kvcompat.helpers import as_pairs", SHELL, "", USE.replace("past[0]", "as_pairs(past)[0]"))
    assert (root / "n.ipynb").read_text() == notebook(*after, **layout)
    assert command("--check", ".").status == 0


def test_a_cell_magic_stays_first(project, command):
    root = project({"n.ipynb": notebook(USE)})
    command(".")
    source = json.loads((root / "n.ipynb").read_text())["cells"][1]["source"]
    assert source[:2] == ["%%time\n", "from kvcompat.helpers import as_pairs\n"]


def test_places_are_given_by_cell(project, command):
    project({"n.ipynb": notebook(SETUP, "x = 1\ncache = transformers.SinkCache(8, 2)", "%time o.past_key_values[0]")})
    assert [line.split(": ")[0] for line in command("--check", ".").out.splitlines()] == [
        "n.ipynb:cell 3:2",
        "n.ipynb:cell 4:1",
    ]
    assert command(".").out.startswith("n.ipynb:cell 3:3: ")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "not a notebook"),
        ("[]", "not a notebook"),
        (notebook(USE, "x = 1\ndef ("), "cell 3: syntax error on line 2"),
    ],
)
def test_a_broken_notebook_is_named_and_untouched(project, command, content, message):
    root = project({"n.ipynb": content})
    assert message in command(".").err
    assert (root / "n.ipynb").read_text() == content
