import ast
from pathlib import Path

ROOT = Path(__file__).parents[1]
HOME = ROOT / "kvcompat/history"


def is_release(node):
    values = [getattr(item, "value", None) for item in node.elts] if isinstance(node, ast.Tuple) else []
    return list(map(type, values)) == [int, int] and values >= [4, 20]


def test_only_the_history_names_a_release():
    sources = [path for package in ("kvcompat", "codemods") for path in (ROOT / package).rglob("*.py")]
    naming = {path for path in sources if any(map(is_release, ast.walk(ast.parse(path.read_bytes()))))}
    assert {path.parent for path in naming} == {HOME}
