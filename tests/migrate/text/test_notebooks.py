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
    read = 'past_of(old_call(model, "4.47")(ids), "4.47")'
    use = USE.replace(
        "past = model(ids).past_key_values", f"from kvcompat.helpers import old_call, past_of\npast = {read}"
    )
    after = SETUP, SHELL, "", use
    assert (root / "n.ipynb").read_text() == notebook(*after, **layout)
    assert command("--check", ".").status == 0


def test_a_cell_magic_stays_first(project, command):
    root = project({"n.ipynb": notebook(SETUP, USE)})
    command(".")
    source = json.loads((root / "n.ipynb").read_text())["cells"][2]["source"]
    assert source[:2] == ["%%time\n", "from kvcompat.helpers import old_call, past_of\n"]


@pytest.mark.parametrize("magic", ["%time ", "%timeit -n 3 ", "%%writefile run.py\n"])
def test_code_behind_a_magic_counts(project, command, magic):
    root = project({"n.ipynb": notebook(SETUP, f"{magic}out = model(ids, past_key_values=past)")})
    assert command(".").status == 0
    assert (root / "n.ipynb").read_text() == notebook(SETUP, f"{magic}out = model(ids, cache=past)")


def test_an_unfinished_cell_stays_and_is_reported_only_if_it_uses_a_cache(project, command):
    cells = SETUP, "def (", "model(ids, past_key_values=", "x = 1\ncache = transformers.SinkCache(8, 2)"
    root = project({"n.ipynb": notebook(*cells, "model(ids, past_key_values=past)")})
    places = [line.split(": ")[0] for line in command("--check", ".").out.splitlines()[1:]]
    assert sorted(places) == ["n.ipynb:cell 4:1", "n.ipynb:cell 5:2"]
    assert command(".").status == 1
    sources = ["".join(cell["source"]) for cell in json.loads((root / "n.ipynb").read_text())["cells"]]
    assert (sources[2:4], sources[-1]) == (list(cells[1:3]), "model(ids, cache=past)")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "not a notebook"),
        ("[]", "not a notebook"),
    ],
)
def test_a_broken_notebook_is_named_and_untouched(project, command, content, message):
    root = project({"n.ipynb": content})
    assert message in command(".").err
    assert (root / "n.ipynb").read_text() == content
