"""A comment, a variable's name, a line break or the lack of a source file never changes a result."""

import sys
import types
from random import Random

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import kvcompat
from kvcompat.dating.register import register
from kvcompat.history.releases import NEWEST
from tests.support import conventions, scenarios
from tests.support.disguises import disguised
from tests.support.models import FIXTURES, RELEASE, old_code

pytestmark = pytest.mark.skipif(RELEASE < NEWEST, reason="the newest release translates every convention")

METHODS = {
    **{name: (it.fixture, it.build) for name, it in scenarios.METHODS.items()},
    "after_stock": ("after_stock", scenarios.VARIANTS["after_stock"].build),
    **{name: (it.fixture, lambda it=it: it.build("llama")) for name, it in conventions.METHODS.items()},
}
seeds = given(seed=st.integers(0, 2**32))
quick = settings(
    derandomize=True, max_examples=2, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)


def span_of(file):
    date = register.date_of({"__name__": file.stem, "__file__": str(file)})
    return date.first, date.last


@pytest.mark.parametrize("file", sorted(FIXTURES.glob("*.py")), ids=lambda file: file.stem)
@quick
@seeds
def test_the_date_stays(file, tmp_path_factory, installed, seed):
    copy = tmp_path_factory.mktemp("disguised") / file.name
    copy.write_text(disguised(file.read_text(), Random(seed)))
    assert span_of(copy) == span_of(file)


def result(build, load):
    with kvcompat.install(), pytest.MonkeyPatch.context() as monkeypatch:
        for module in (scenarios, conventions):
            monkeypatch.setattr(module, "old_code", load)
        model = build()
        return [scenarios.observe(model, it) for it in (scenarios.left_padded, scenarios.beams)]


@pytest.mark.parametrize("name", METHODS)
@quick
@seeds
def test_the_result_stays(name, tmp_path_factory, seed):
    (fixture, build), folder = METHODS[name], tmp_path_factory.mktemp("disguised")
    source = (FIXTURES / f"{fixture}.py").read_text()
    (folder / f"{fixture}.py").write_text(disguised(source, Random(seed)))
    assert result(build, lambda fixture: old_code(fixture, folder)) == result(build, old_code)


@pytest.mark.parametrize("name", METHODS)
def test_the_result_stays_without_a_file(name, monkeypatch):
    def executed(fixture):
        module = types.ModuleType("unfiled")
        monkeypatch.setitem(sys.modules, module.__name__, module)
        exec((FIXTURES / f"{fixture}.py").read_text(), vars(module))
        return module

    assert result(METHODS[name][1], executed) == result(METHODS[name][1], old_code)
