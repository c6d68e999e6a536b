"""Compare a model with what its method gave on its own release."""

import json

import pytest

from tests.support import scenarios
from tests.support.scenarios import CASES, observe

EXPECTED = json.loads(scenarios.RECORDING.read_text())


def check(model, case):
    compare(observe(model, CASES[case][1]), EXPECTED[case])


def compare(got, recorded):
    wanted = dict(recorded)
    assert got.pop("numbers", []) == pytest.approx(wanted.pop("numbers", []), abs=2e-4, rel=1e-4)
    assert got == wanted
