"""Each drawn program gives, under `install`, what it gave on the release that it is dated for."""

import json

import pytest

import kvcompat
from kvcompat.history.releases import parse
from tests.differential import programs
from tests.support.bridging import _clean  # noqa: F401
from tests.support.models import RELEASE

RECORDED = {path.stem: json.loads(path.read_text()) for path in sorted(programs.RECORDINGS.glob("*.json"))}


def agrees(got, wanted):
    if isinstance(wanted, list):
        return isinstance(got, list) and len(got) == len(wanted) and all(map(agrees, got, wanted))
    return got == (pytest.approx(wanted, abs=1e-3, rel=1e-4) if isinstance(wanted, float) else wanted)


@pytest.mark.parametrize("name", programs.PROGRAMS)
@pytest.mark.parametrize("version", [version for version in RECORDED if parse(version) <= RELEASE])
def test_gives_what_its_release_gave(version, name):
    kvcompat.install(written_for=version)
    if (RELEASE, name, version) == ((4, 38), "square_masks", "4.37.2"):
        with pytest.raises(kvcompat.CompatError, match="ignores a 4-D mask"):
            programs.run(name, 0, parse(version))
        return
    for seed in range(programs.PROGRAMS[name][1]):
        got, wanted = programs.run(name, seed, parse(version)), RECORDED[version][f"{name} {seed}"]
        assert agrees(got, wanted), f"seed {seed}: {got} is not {wanted}"
