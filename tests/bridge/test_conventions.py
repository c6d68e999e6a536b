"""Code of each convention gives, on each later release, what it gave on its own. docs/support.md shows the results."""

import json

import pytest

import kvcompat
from kvcompat.history.releases import parse
from tests.support import conventions, scenarios
from tests.support.conventions import METHODS, observe
from tests.support.models import FAMILIES, RELEASE, tiny
from tests.support.recorded import check, compare

CASES = [
    (name, family) for name, method in METHODS.items() if parse(method.release) <= RELEASE for family in method.families
]
_TUPLE = {"gpt_neox": "shift_neox", "falcon": "shift_falcon", "opt": "top_keys_opt", "gpt2": "top_keys_gpt2"}


def check_all(model, name, family, chosen=None):
    recorded = json.loads(METHODS[name].recording.read_text())
    for scenario in chosen or conventions.scenarios(METHODS[name], family):
        compare(observe(model, scenario), recorded[f"{name}/{family}/{scenario.__name__}"])


@pytest.mark.parametrize(("convention", "family"), [*(("tuple", family) for family in FAMILIES), *CASES])
def test_support(convention, family, installed, record_property):
    own_release = METHODS[convention].release if convention in METHODS else scenarios.OWN_RELEASE
    record_property("support", f"{convention}/{own_release}/{family}")
    if convention == "tuple":
        method = _TUPLE.get(family, "shift")
        check(kvcompat.patch(scenarios.METHODS[method].build(family)), f"{method}-left_padded")
        return
    # A hook that only edits the mask could have been written for any release.
    written_for = METHODS[convention].release if "hooks" in convention else None
    check_all(kvcompat.patch(METHODS[convention].build(family), written_for), convention, family)


@pytest.mark.parametrize(("name", "family"), CASES)
def test_written_for_under_the_default_backend(name, family):
    # On its own release, and for hooks, sdpa means that there may be no mask.
    backend = "eager" if parse(METHODS[name].release) == RELEASE or "hooks" in name else None
    kvcompat.install(written_for=METHODS[name].release)
    check_all(METHODS[name].build(family, backend), name, family, (conventions.left_padded, conventions.evicting_loop))


@pytest.mark.parametrize("name", [name for name, family in CASES if family == "llama" and "hooks" not in name])
def test_install_alone(name, installed):
    check_all(METHODS[name].build("llama"), name, "llama", (conventions.left_padded, conventions.beams))


@pytest.mark.parametrize(("name", "family"), [case for case in CASES if parse(METHODS[case[0]].release) == RELEASE])
def test_recording_holds_without_kvcompat_and_is_not_the_stock_models(name, family):
    check_all(METHODS[name].build(family), name, family)
    recorded = json.loads(METHODS[name].recording.read_text())[f"{name}/{family}/left_padded"]
    assert conventions.left_padded(tiny(family, "eager"))["numbers"] != pytest.approx(recorded["numbers"], abs=1e-2)
