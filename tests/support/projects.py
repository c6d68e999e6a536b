import textwrap
from pathlib import Path

from kvcompat.dating.register import Register
from kvcompat.dating.rules import Circumstances
from kvcompat.dating.statements import Statements

HOST = (5, 27)


def write(path, text):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text))
    return path


def register_with(*statements):
    said = Statements()
    for written_for in statements:
        said = said.adding(written_for)
    register = Register()
    register.reset(Circumstances(HOST, said))
    return register


def date(path, *statements, name=None, patched=None, register=None):
    """Of the module in this file, which is not run."""
    path = Path(path)
    name = name or ".".join(part for part in path.with_suffix("").parts if part != "site-packages")
    scope = {"__name__": name, "__package__": name.rpartition(".")[0], "__file__": str(path.absolute())}
    return (register or register_with(*statements)).date_of(scope, None, patched)


def span(found):
    return (found.first, found.last) if found.is_old else "current"
