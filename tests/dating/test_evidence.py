"""What counts as evidence, in a file and in code that has none."""

import textwrap

import pytest

from kvcompat.dating.evidence.compiled import read_code
from kvcompat.dating.evidence.findings import Evidence, range_of
from kvcompat.dating.evidence.sources import SourceFile
from kvcompat.history.releases import NEVER
from tests.support.projects import date, span, write

LISTS = (4, 36), (4, 55)
CASES = [
    ("def f(c): return c.key_cache", LISTS),
    ("def f(c):\n if c: return c.key_cache", LISTS),
    ("def f(c): return [it.key_cache for it in c]", LISTS),
    ("from transformers import SinkCache", ((4, 36), (4, 57))),
    ("def f(m, x): m(x, past_key_value=None)", ((4, 33), (4, 57))),
    ("def f(m, x): m(input_ids=x, cache=None)", "current"),
    ("class M(B):\n _tied_weights_keys = ['a']", ((4, 33), (4, 57))),
    ("def f(c): return c.config.rope_scaling['type']", ((4, 33), (4, 57))),
    ("# c.key_cache\nx = 'c.key_cache'", "current"),
    ("def f(key_cache): return key_cache", "current"),
    ("def f(c):\n try: return c.key_cache\n except AttributeError: return None", "current"),
    ("def f(c):\n if hasattr(c, 'key_cache'): return c.key_cache", "current"),
    ("def f(c):\n if hasattr(c, 'layers'): return c.layers\n return c.key_cache", "current"),
    ("def f(c): return c.key_cache if hasattr(c, 'x') else None", "current"),
    ("try:\n from transformers import SinkCache\nexcept ImportError:\n pass", "current"),
    ("import transformers\ndef f(c):\n if transformers.__version__ < '4.50': return c.key_cache", "current"),
    ("class Own:\n def __init__(self): self.key_cache = []\ndef f(c): return c.key_cache", "current"),
    ("def f(c): return c.key_cache\ndef g(c): return c.rope_parameters", "current"),
    ("import transformers as hf\nhf.SinkCache()", ((4, 36), (4, 57))),
    ("from transformers import cache_utils as c\nc.SinkCache()", ((4, 36), (4, 57))),
    ("from other import SinkCache", "current"),
]


@pytest.mark.parametrize(("code", "wanted"), CASES)
def test_in_a_file(code, wanted):
    assert span(date(write("paper.py", code))) == wanted


@pytest.mark.parametrize(("code", "wanted"), CASES)
def test_without_a_file(code, wanted):
    evidence = Evidence([SourceFile("<string>", uses=read_code([compile(code, "<string>", "exec")]))])
    found = range_of(evidence.start, evidence.end)
    assert ("current" if found.last == NEVER else tuple(found)) == wanted


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("latin-1", "\n")])
def test_files_as_people_save_them(encoding, newline):
    header = "# coding: latin-1\n" * (encoding == "latin-1")
    code = textwrap.dedent("# café\ndef f(c):\n\treturn (c\n\t\t.\\\nkey_cache)\n")
    file = write("paper.py", "")
    file.write_text(header + code, encoding, newline=newline)
    assert span(date(file)) == LISTS


def test_a_file_that_does_not_parse_is_passed_over():
    write("paper/__init__.py", "")
    write("paper/python2.py", "print c.key_cache")
    assert span(date(write("paper/core.py", ""))) == "current"
