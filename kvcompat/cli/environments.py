"""The old release: a folder of just the packages that must differ, which goes in front of the installed ones."""

import hashlib
import json
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.version import Version

from kvcompat import history
from kvcompat.cli.inside.settings import Setting
from kvcompat.cli.processes import execute, say
from kvcompat.errors import CompatError
from kvcompat.history.releases import parse

# These go with transformers, and share its dependencies. pip keeps the installed ones where they fit the old release.
_COMPANIONS = ("accelerate", "datasets", "peft")
# accelerate began to need a later huggingface_hub before it said so.
_BESIDE_OLD_HUB = {"accelerate": "<0.31"}
# Old tokenizers have no wheel for later Pythons. The last of these has one for all.
_LATER_TOKENIZERS = ("0.15.2", "0.20.3", "0.21.4")
_PIP = (sys.executable, "-m", "pip", "install")
_NOTE = "kvcompat-note.txt"
_PYTHON = f"Python {sys.version_info.major}.{sys.version_info.minor}"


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


def in_full(release: str) -> str:
    """With three numbers, as in 4.33.0."""
    parse(release)
    release = str(Version(release))
    return release + ".0" * (2 - release.count("."))


def settings_for(release: str, extras: Sequence[str] = ()) -> dict[Setting, str]:
    """What makes this Python run the old release."""
    folder = packages_for(release, extras)
    if (folder / _NOTE).exists():
        say((folder / _NOTE).read_text())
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
    into_draft = "--target", str(draft), "--upgrade", "--no-deps", "--no-user", "--no-compile"
    _pip(wanted[0], *into_draft, wanted[0])
    _fit_tokenizers(draft)
    # A dry run tells what else would have to change here. Only that is installed, and elsewhere.
    _pip(wanted[0], "--quiet", "--dry-run", "--report", str(report), *wanted, beside=draft)
    changes = [item["metadata"] for item in json.loads(report.read_bytes())["install"]]
    if changes:
        _pip(wanted[0], *into_draft, *(f"{change['name']}=={change['version']}" for change in changes))
    return draft


def _fit_tokenizers(draft: Path) -> None:
    """Have the draft's transformers ask for a tokenizers that has a wheel here, if its own has none."""
    transformers = _find("transformers", [str(draft)])
    assert transformers is not None
    own = next((need for need in _needs(transformers) if need.name == "tokenizers"), None)
    if own is None or _has_wheel(str(own)):
        return
    lowest = [Version(bound.version) for bound in own.specifier if bound.operator == ">="]
    choices = (f"tokenizers=={it}" for it in _LATER_TOKENIZERS if all(Version(it) > bound for bound in lowest))
    if (later := next(filter(_has_wheel, choices), None)) is None:
        return
    for path, pattern, replacement in (
        (next(draft.glob("transformers-*/METADATA")), r"(?m)^Requires-Dist: tokenizers.*", f"Requires-Dist: {later}"),
        # It checks this table as it is imported.
        (draft / "transformers/dependency_versions_table.py", r'"tokenizers[<>=!][^"]*"', f'"{later}"'),
    ):
        path.write_text(re.sub(pattern, replacement, path.read_text("utf-8")), "utf-8")
    (draft / _NOTE).write_text(f"{own} has no wheel for {_PYTHON}, so transformers {transformers.version} gets {later}")


def _has_wheel(requirement: str) -> bool:
    command = [*_PIP, "--dry-run", "--no-deps", "--only-binary", ":all:", requirement]
    return not subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True).returncode


def _pip(goal: str, *arguments: str, beside: Path | None = None) -> None:
    """pip takes the packages in `beside` for installed."""
    path = os.pathsep.join(filter(None, (str(beside or ""), os.environ.get("PYTHONPATH"))))
    ending = execute([*_PIP, "--prefer-binary", *arguments], {**os.environ, "PYTHONPATH": path})
    if ending.status:
        raise CompatError(
            f"{goal} does not install for {_PYTHON}. If another Python has it, run the program with that one, or name "
            f"it to verify with --python. pip ended with:\n{ending.last_lines}"
        )
