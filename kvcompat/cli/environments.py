"""The old release: a folder of just the packages that must differ, which goes in front of the installed ones."""

import hashlib
import json
import os
import subprocess
import sys
import sysconfig
import tempfile
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

from kvcompat.cli.processes import execute, say
from kvcompat.errors import CompatError

# These go with transformers, and share its dependencies. pip keeps the installed ones where they fit the old release.
_COMPANIONS = ("accelerate", "datasets", "peft")


def installed(name: str, path: list[str] | None = None) -> str | None:
    found = metadata.distributions(name=name, path=path or sys.path)
    return next((distribution.version for distribution in found), None)


def release_of(python: str) -> str:
    question = "from importlib.metadata import version; print(version('transformers'))"
    answer = subprocess.run([python, "-c", question], stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if answer.returncode or not answer.stdout.split():
        raise CompatError(f"{python} is not a Python, 3.8 or later, with transformers installed.")
    return answer.stdout.split()[-1]


def packages_for(release: str) -> Path:
    companions = {name: version for name in _COMPANIONS if (version := installed(name))}
    identity = repr((sys.prefix, sys.implementation.cache_tag, sysconfig.get_platform(), companions))
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "kvcompat").absolute()
    folder = home / f"transformers-{release}-{hashlib.sha256(identity.encode()).hexdigest()[:8]}"
    wanted = f"transformers=={release}"
    if not _is_whole(folder, wanted):
        say(f"building transformers {release} in {folder}, once")
        home.mkdir(parents=True, exist_ok=True)
        # Built aside and then renamed, so that an interrupted build is never taken for a whole one.
        with tempfile.TemporaryDirectory(dir=home, prefix=".draft-") as scratch:
            draft = _build(Path(scratch), [wanted, *companions])
            if not _is_whole(folder, wanted):  # another run may have got there first
                if folder.exists():
                    folder.rename(Path(scratch, "stale"))
                draft.rename(folder)
    return folder


def _is_whole(folder: Path, wanted: str) -> bool:
    """It leans on installed packages, which may have changed since it was built."""
    path = [str(folder), *sys.path]
    needs = [need for package in metadata.distributions(path=path[:1]) for need in package.requires or ()]
    for need in map(Requirement, [wanted, *(need for need in needs if "extra" not in need.partition(";")[2])]):
        if need.marker is None or need.marker.evaluate():
            version = installed(need.name, path)
            if version is None or not need.specifier.contains(version, prereleases=True):
                return False
    return folder.is_dir()


def _build(scratch: Path, wanted: list[str]) -> Path:
    draft, report = scratch / "packages", scratch / "report.json"
    draft.mkdir()
    # A dry run tells what would have to change here. Only that is installed, and elsewhere.
    _pip(wanted[0], "--dry-run", "--report", str(report), *wanted)
    changes = [item["metadata"] for item in json.loads(report.read_bytes())["install"]]
    if changes:
        pins = [f"{change['name']}=={change['version']}" for change in changes]
        _pip(wanted[0], "--target", str(draft), "--no-deps", "--no-user", "--no-compile", *pins)
    return draft


def _pip(goal: str, *arguments: str) -> None:
    ending = execute([sys.executable, "-m", "pip", "install", "--prefer-binary", *arguments], os.environ)
    if ending.status:
        raise CompatError(
            f"{goal} does not install for Python {sys.version_info.major}.{sys.version_info.minor}. If another "
            f"Python has it, name that one with --python. pip ended with:\n{ending.last_lines}"
        )
