"""However a file is laid out, the rewrite means the same and keeps its comments."""

import ast
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvcompat_migrate.syntax import commas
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


GAPS = st.sampled_from(["", " ", "\n    ", "  # note\n    ", "\n    # note\n    "])
ITEMS = st.lists(
    st.tuples(st.sampled_from(["a", "(b)", "g(1, 2)", "'#,)'"]), GAPS, st.booleans()), min_size=1, max_size=4
)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(GAPS, ITEMS, st.booleans(), st.booleans())
def test_editing_a_list_keeps_its_other_items_and_its_comments(opening, items, trailing_comma, append):
    commas_after = [*[","] * (len(items) - 1), "," * trailing_comma]
    call = (
        f"f({opening}"
        + "".join(f"{code}{comma}{gap}" for (code, gap, _), comma in zip(items, commas_after, strict=True))
        + ")"
    )
    items[0] = (*items[0][:2], True)
    edited = commas.edit_arguments(
        call, lambda codes: [c if i[2] else None for c, i in zip(codes, items, strict=True)] + ["z=1"] * append
    )
    wanted = [code for code, _, kept in items if kept] + ["z=1"] * append
    assert ast.dump(ast.parse(edited)) == ast.dump(ast.parse(f"f({', '.join(wanted)})"))
    assert edited.count("# note") == call.count("# note")
