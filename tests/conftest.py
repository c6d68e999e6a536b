import gc

import pytest

from kvcompat.dating.units import DatedUnit

# torch and transformers are millions of lasting objects. Going over them again and again took a quarter of the time.
gc.set_threshold(100_000, 20, 100)


@pytest.fixture(autouse=True, scope="session")
def _tests_are_undated():
    """A test file mixes the names of many releases. So it shows no date, and a test that needs one states it."""

    def unless_a_test(sources):
        return lambda unit: [] if unit.name.startswith("tests.") else sources(unit)

    with pytest.MonkeyPatch.context() as monkeypatch:
        for name in ("own_sources", "package_sources"):
            monkeypatch.setattr(DatedUnit, name, unless_a_test(getattr(DatedUnit, name)))
        yield
