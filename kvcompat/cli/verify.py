"""`kvcompat verify`: the two runs."""

import json
import os
import shutil
import signal
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from packaging.version import Version

from kvcompat.cli import environments
from kvcompat.cli.compare import compare
from kvcompat.cli.inside.settings import Setting, with_settings
from kvcompat.cli.processes import SharedInput, execute, say
from kvcompat.cli.program import Program
from kvcompat.cli.recording import Recording
from kvcompat.cli.verdict import Verdict
from kvcompat.dating.pins import find_pin
from kvcompat.errors import CompatError
from kvcompat.history.releases import parse

_DEFAULTS = {"PYTHONHASHSEED": "0", "TORCHDYNAMO_DISABLE": "1"}  # a compiled call cannot be recorded


@dataclass
class ProgramRun:
    program: Program
    python: str
    release: str
    manner: str
    settings: dict[Setting, str]

    def __str__(self) -> str:
        precision = ", in float32" if self.settings.get(Setting.FLOAT32) else ""
        return f"transformers {self.release}, {self.manner}{precision}"

    def record(self, folder: Path, source: SharedInput) -> Recording:
        say(f"running on {self}")
        folder.mkdir()
        # A child that is started as plain `python` must be this one too.
        path = os.path.dirname(self.python) + os.pathsep + os.environ.get("PATH", os.defpath)
        settings = {**self.settings, Setting.RECORD: str(folder)}
        environment = with_settings({**_DEFAULTS, **os.environ, "PATH": path}, settings)
        ending = execute(self.program.command(self.python), environment, source)
        if ending.status:
            how = f"exit status {ending.status}" if ending.status > 0 else f"signal {-ending.status}"
            raise CompatError(f"The run on {self}, failed with {how}.\n{ending.last_lines}".strip())
        recording = Recording(folder, self.release, str(self), Setting.MIGRATED in self.settings)
        if not recording.files:
            raise CompatError(
                f"No model was called on {self}. If the program skips work whose results it finds on disk, remove "
                "them at its start. Calls are seen of transformers models, and of their layers."
            )
        return recording


@dataclass
class VerifyOptions:
    against: str | None
    python: str | None
    extras: list[str]
    migrated: str | None
    tolerance: float | None
    float32: bool
    emulates_flash: bool


def verify(program: Program, options: VerifyOptions) -> Verdict:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that children and drafts are cleared away
    if hasattr(signal, "SIGTTIN"):  # or reading a terminal would suspend a background job
        signal.signal(signal.SIGTTIN, signal.SIG_IGN)
    release = environments.installed("transformers")
    if release is None:
        raise CompatError(f"transformers is not installed for {sys.executable}.")
    twin = _migrated(program, Path(options.migrated)) if options.migrated is not None else None  # before any build
    old = _old_run(program, options)
    if twin:
        new = ProgramRun(twin[0], sys.executable, release, "migrated", twin[1])
    else:
        settings = {Setting.BRIDGE: "1", Setting.WRITTEN_FOR: json.dumps([old.release])}
        new = ProgramRun(program, sys.executable, release, "through kvcompat", settings)
    for run in (old, new):
        run.settings |= {Setting.FLOAT32: "1" * options.float32, Setting.FLASH: "1" * options.emulates_flash}
    source = SharedInput()
    with tempfile.TemporaryDirectory(prefix="kvcompat-") as scratch:
        recordings = old.record(Path(scratch, "old"), source), new.record(Path(scratch, "new"), source)
        return compare(*recordings, options.tolerance)


def _old_run(program: Program, options: VerifyOptions) -> ProgramRun:
    against = options.against
    if against is not None:
        parse(against)
    settings = {Setting.INERT: "1"}
    if options.python is not None:
        python = _interpreter(options.python)
        release = environments.release_of(python)
        if against and Version(release).release[: len(Version(against).release)] != Version(against).release:
            raise CompatError(f"{python} has transformers {release}, not {against}.")
        return ProgramRun(program, python, release, "bare", settings)
    if against is None:
        pin = find_pin(program.folders)
        if pin is None:
            raise CompatError("The project has no transformers pin. Name its release, as in --against 4.33.0.")
        say(f"against transformers {pin}")
        against = pin.version
    release = environments.in_full(against)
    settings |= environments.settings_for(release, options.extras)
    return ProgramRun(program, sys.executable, release, "bare", settings)


def _interpreter(name: str) -> str:
    """From its path, its name or its environment's folder. Links stay, since an environment's Python is one."""
    folders = os.pathsep.join(os.path.join(name, part) for part in ("bin", "Scripts", ""))
    found = shutil.which("python", path=folders) if os.path.isdir(name) else shutil.which(name)
    if found is None:
        raise CompatError(f"There is no Python at {name!r}.")
    return os.path.abspath(found)


def _migrated(program: Program, path: Path) -> tuple[Program, dict[Setting, str]]:
    """The migrated program, and the settings that make it import its own copy of the project."""
    if not path.exists():
        raise CompatError(f"There is no migrated script or folder at {str(path)!r}.")
    path = path.resolve()
    if program.script is None:
        if not path.is_dir():
            raise CompatError(f"With {program.name} as the program, --migrated takes the copy of the current folder.")
        return program, {Setting.ORIGINAL: str(Path.cwd()), Setting.MIGRATED: str(path)}

    script = Path(program.script).resolve()
    if path.is_dir():
        places = [(root, path / script.relative_to(root)) for root in reversed(script.parents)]
        original, twin = next(((root, twin) for root, twin in places if twin.exists() and twin != script), (None, None))
        if original is None or twin is None:
            raise CompatError(f"{path} holds no copy of {script.name}. Give --migrated the migrated script itself.")
    else:
        original, twin = script, path
        while original.name == path.name and original != path:
            original, path = original.parent, path.parent
    return program.with_script(twin), {Setting.ORIGINAL: str(original), Setting.MIGRATED: str(path)}
