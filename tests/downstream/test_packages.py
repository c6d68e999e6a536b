"""Old packages, unchanged, give on the newest transformers what they give on their own."""

import json
import os
import subprocess
import sys

import pytest

from tests.downstream.uses import use

OWN_RELEASE = "4.34.0"
PACKAGES = ["attention_sinks", "fschat", "peft", "medusa", "jsonformer"]


@pytest.fixture(scope="module")
def on_own_release(old_releases):
    path = os.pathsep.join([str(old_releases / OWN_RELEASE), os.environ["PYTHONPATH"]])
    command = [sys.executable, "-m", "tests.downstream.uses", *PACKAGES]
    done = subprocess.run(command, env={**os.environ, "PYTHONPATH": path}, stdout=subprocess.PIPE, check=True)
    results = json.loads(done.stdout.splitlines()[-1])
    assert results["release"] == OWN_RELEASE
    return results


def approximately(value):
    if isinstance(value, dict):
        return {key: approximately(item) for key, item in value.items()}
    return pytest.approx(value, rel=1e-4) if isinstance(value, float) else value


@pytest.mark.parametrize("package", PACKAGES)
def test_package_gives_its_own_releases_results(package, on_own_release):
    assert use(package) == approximately(on_own_release[package])
