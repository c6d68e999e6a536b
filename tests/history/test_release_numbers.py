import ast
from pathlib import Path

ROOT = Path(__file__).parents[2]
HOME = ROOT / "kvcompat/history"


def is_release(node):
    values = [getattr(item, "value", None) for item in node.elts] if isinstance(node, ast.Tuple) else []
    return list(map(type, values)) == [int, int] and values >= [4, 20]


def test_only_the_history_names_a_release():
    sources = [path for package in ("kvcompat", "codemods") for path in (ROOT / package).rglob("*.py")]
    naming = {path for path in sources if any(map(is_release, ast.walk(ast.parse(path.read_bytes()))))}
    assert {path.parent for path in naming} == {HOME}


def test_only_the_host_and_the_installers_compare_the_host_with_a_release():
    def asks(path):
        calls = (node.func for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, ast.Call))
        return any(getattr(function, "id", None) == "has" for function in calls)

    asking = list(filter(asks, (ROOT / "kvcompat").rglob("*.py")))
    assert asking
    assert [path for path in asking if path.parent.name != "host" and path.name != "install.py"] == []
