"""However a file is laid out, the rewrite means the same and keeps its comments."""

import ast
import re

import pytest

from tests.support.rewriting import FIXTURES, run


@pytest.mark.parametrize("path", FIXTURES, ids=lambda path: path.stem)
def test_line_ends_and_tabs_carry_over_to_new_lines(path):
    def resave(text):
        return re.sub(r"(?m)^(?:    )+", lambda found: "\t" * (len(found[0]) // 4), text).replace("\n", "\r\n")

    plain = run(path.read_text()).code
    assert plain != path.read_text()
    assert run(resave(path.read_text())).code == resave(plain)


@pytest.mark.parametrize("path", FIXTURES, ids=lambda path: path.stem)
def test_a_comment_on_every_line_changes_nothing_else(path):
    commented = re.sub(r"(?m)^(?!.*\"\"\")(.+)$", r"\1  # note", path.read_text())
    assert ast.dump(ast.parse(run(commented).code)) == ast.dump(ast.parse(run(path.read_text()).code))


@pytest.mark.parametrize(
    "call", ["(name)", "(name,)", "(\n    name,  # note\n)", "(\n    name  # note\n)", "(\n    name\n)"]
)
def test_an_added_argument_keeps_the_comments(call):
    code = run(f"from transformers import AutoModel\nAutoModel.from_pretrained{call}\n", written_for=(4, 40)).code
    assert ast.unparse(ast.parse(code).body[1]) == "AutoModel.from_pretrained(name, dtype='float32')"
    assert code.count("# note") == call.count("# note")


def test_syntax_newer_than_the_oldest_python():
    code = run("import transformers\ntype Ids[T] = list[T]\nmodel(x, past_key_values=past)\n").code
    assert code == "import transformers\ntype Ids[T] = list[T]\nmodel(x, cache=past)\n"
