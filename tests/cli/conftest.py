import os

import pytest

from kvcompat.cli.environments import packages_for
from tests.support.command import ROOT


@pytest.fixture(scope="session", autouse=True)
def _environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("PYTHONPATH", os.pathsep.join(map(str, (ROOT, ROOT / "codemods"))))
        yield


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / ".git").mkdir()
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture(scope="session")
def old_packages(_environment):
    """transformers 4.33.0, built once as a user's would be."""
    return packages_for("4.33.0")
