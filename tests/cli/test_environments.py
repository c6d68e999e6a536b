"""Builds from a folder of made-up wheels, which pip is pointed at as a user would point it."""

import shutil
import zipfile
from importlib import metadata
from pathlib import Path

import pytest

from kvcompat import CompatError
from kvcompat.cli import environments
from kvcompat.cli.environments import installed, packages_for, settings_for
from kvcompat.cli.inside.settings import Setting


def publish(name, version, needs=(), files=None):
    with zipfile.ZipFile(f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        fields = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
        about = {
            "METADATA": "\n".join([*fields, *(f"Requires-Dist: {need}" for need in needs)]),
            "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any",
            "RECORD": "",
        }
        for path, text in (files or {f"{name}.py": ""}).items():
            wheel.writestr(path, text)
        for path, text in about.items():
            wheel.writestr(f"{name}-{version}.dist-info/{path}", text)


@pytest.fixture(autouse=True)
def cache(project, monkeypatch):
    for name, needs in {"transformers": ["packaging", "sidekick"], "sidekick": [], "extra": []}.items():
        publish(name, "4.1.0", needs)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(project))
    monkeypatch.setenv("XDG_CACHE_HOME", str(project / "cache"))
    return project / "cache" / "kvcompat"


def test_it_holds_only_what_differs_is_kept_and_is_rebuilt_once_broken(cache, capfd):
    before = installed("transformers")
    folder = packages_for("4.1.0")
    assert {package.name for package in metadata.distributions(path=[str(folder)])} == {"transformers", "sidekick"}
    assert (installed("transformers"), installed("sidekick")) == (before, None)
    assert "Successfully installed" in capfd.readouterr().err

    assert packages_for("4.1.0") == folder
    assert capfd.readouterr().err == ""

    shutil.rmtree(folder / "sidekick-4.1.0.dist-info")
    assert installed("sidekick", [str(packages_for("4.1.0"))]) == "4.1.0"
    assert list(cache.iterdir()) == [folder]


def test_an_interrupted_build_is_never_in_place(cache, monkeypatch):
    pip = environments._pip

    def interrupt(goal, *arguments):
        pip(goal, *arguments)
        if "--target" in arguments:
            assert not list(cache.glob("transformers-*"))  # as a kill would leave it
            raise KeyboardInterrupt

    monkeypatch.setattr(environments, "_pip", interrupt)
    with pytest.raises(KeyboardInterrupt):
        packages_for("4.1.0")
    assert not list(cache.iterdir())


def test_other_packages_can_be_added():
    assert installed("extra", [str(packages_for("4.1.0", ["extra<5"]))]) == "4.1.0"


def test_a_tokenizers_with_no_wheel_gives_way_to_the_next_that_has_one(capfd):
    table = "transformers/dependency_versions_table.py"
    need = "tokenizers>=0.19,<0.20"
    publish("transformers", "4.3.0", [need], {table: f'deps = {{"tokenizers": "{need}"}}'})
    for version in ("0.15.2", "0.20.3", "0.21.4"):
        publish("tokenizers", version)
    folder = Path(settings_for("4.3.0")[Setting.PACKAGES])
    assert installed("tokenizers", [str(folder)]) == "0.20.3"
    assert (folder / table).read_text() == 'deps = {"tokenizers": "tokenizers==0.20.3"}'
    capfd.readouterr()

    settings_for("4.3.0")
    (note,) = capfd.readouterr().err.splitlines()
    assert note.endswith("so transformers 4.3.0 gets tokenizers==0.20.3")


def test_a_release_that_does_not_install(cache):
    with pytest.raises(CompatError, match=r"(?s)4.2.0 does not install.*--python.*No matching distribution"):
        packages_for("4.2.0")
    assert not list(cache.iterdir())
