"""The old release: a folder of just the packages that must differ, which goes in front of the installed ones."""

import hashlib
import json
import os
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement

from kvcompat import history
from kvcompat.cli.inside.settings import Setting
from kvcompat.cli.processes import execute, say
from kvcompat.errors import CompatError
from kvcompat.history.releases import parse

# These go with transformers, and share its dependencies. pip keeps the installed ones where they fit the old release.
_COMPANIONS = ("accelerate", "datasets", "peft")
# accelerate began to need a later huggingface_hub before it said so.
_BESIDE_OLD_HUB = {"accelerate": "<0.31"}


def _find(name: str, path: list[str]) -> metadata.Distribution | None:
    return next(iter(metadata.distributions(name=name, path=path)), None)


def installed(name: str, path: list[str] | None = None) -> str | None:
    package = _find(name, path or sys.path)
    return package.version if package else None


def release_of(python: str) -> str:
    question = "from importlib.metadata import version; print(version('transformers'))"
    answer = subprocess.run([python, "-c", question], stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if answer.returncode or not answer.stdout.split():
        raise CompatError(f"{python} is not a Python, 3.8 or later, with transformers installed.")
    return answer.stdout.split()[-1]


def settings_for(release: str, extras: Sequence[str] = ()) -> dict[Setting, str]:
    """What makes this Python run the old release."""
    folder = packages_for(release, extras)
    transformers = _find("transformers", [str(folder), *sys.path])
    assert transformers is not None
    # New releases bring `kernels` along. Older ones use it only if it is there, and fail on a later one than they knew.
    is_needed = any(need.name == "kernels" for need in (*_needs(transformers), *map(_requirement, extras)))
    return {
        Setting.PACKAGES: str(folder),
        Setting.PACKAGES_FOR: sys.implementation.cache_tag,
        Setting.HIDDEN: "" if is_needed else "kernels",
    }


def packages_for(release: str, extras: Sequence[str] = ()) -> Path:
    companions = [name for name in _COMPANIONS if installed(name)]
    wanted = [Requirement(f"transformers=={release}"), *map(_requirement, extras)]
    limits = _BESIDE_OLD_HUB if parse(release) in history.HOLDS_HUB_BACK else {}
    wanted += [Requirement(name + limits.get(name, "")) for name in companions]
    identity = repr((sys.prefix, sys.implementation.cache_tag, sysconfig.get_platform(), list(map(str, wanted))))
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "kvcompat").absolute()
    folder = home / f"transformers-{release}-{hashlib.sha256(identity.encode()).hexdigest()[:8]}"
    if not _is_whole(folder, wanted):
        say(f"building transformers {release} in {folder}, once")
        home.mkdir(parents=True, exist_ok=True)
        # Built aside and then renamed, so that an interrupted build is never taken for a whole one.
        with tempfile.TemporaryDirectory(dir=home, prefix=".draft-") as scratch:
            draft = _build(Path(scratch), list(map(str, wanted)))
            if not _is_whole(folder, wanted):  # another run may have got there first
                if folder.exists():
                    folder.rename(Path(scratch, "stale"))
                draft.rename(folder)
    return folder


def _requirement(text: str) -> Requirement:
    try:
        return Requirement(text)
    except InvalidRequirement:
        raise CompatError(f"{text!r} is not a requirement, such as peft==0.5.0.") from None


def _needs(package: metadata.Distribution) -> list[Requirement]:
    needs = (Requirement(need) for need in package.requires or () if "extra" not in need.partition(";")[2])
    return [need for need in needs if need.marker is None or need.marker.evaluate()]


def _is_whole(folder: Path, wanted: list[Requirement]) -> bool:
    """It leans on installed packages, which may have changed since it was built."""
    path = [str(folder), *sys.path]
    packages = [*metadata.distributions(path=path[:1]), *filter(None, (_find(need.name, path) for need in wanted))]
    for need in (*wanted, *(need for package in packages for need in _needs(package))):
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
