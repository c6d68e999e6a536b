"""`kvcompat run`."""

import json
import os
import signal
import subprocess
from pathlib import Path

from kvcompat.cli import environments
from kvcompat.cli.inside.settings import Setting, with_settings
from kvcompat.cli.processes import say
from kvcompat.cli.program import Program
from kvcompat.dating.dates import spell_range
from kvcompat.dating.evidence.findings import Evidence
from kvcompat.dating.evidence.sources import source_at
from kvcompat.dating.pins import find_pin
from kvcompat.dating.rules import failing_import
from kvcompat.dating.statements import Statements, WrittenFor
from kvcompat.errors import CompatError
from kvcompat.history.releases import NEWEST, Release, parse


def run(program: Program, written_for: list[str], explains: bool, emulates_flash: bool) -> int:
    host = parse(version) if (version := environments.installed("transformers")) else NEWEST
    stated = _stated(written_for, host)
    settings = {Setting.BRIDGE: "1", Setting.WRITTEN_FOR: json.dumps(stated), Setting.EXPLAIN: "1" if explains else ""}
    settings[Setting.FLASH] = "1" if emulates_flash else ""
    if not any(isinstance(it, str) for it in stated) and _has_pin(program, host):
        settings[Setting.PROJECT] = json.dumps(list(map(str, program.folders)))
    return _start(program, settings)


def run_on(program: Program, release: str, extras: list[str], emulates_flash: bool) -> int:
    """On the old release itself, with no bridge."""
    release = environments.in_full(release)
    settings = environments.settings_for(release, extras)
    say(f"running on transformers {release}, bare")
    return _start(program, {**settings, Setting.INERT: "1", Setting.FLASH: "1" if emulates_flash else ""})


def _start(program: Program, settings: dict[Setting, str]) -> int:
    command, environment = program.command(), with_settings(os.environ, settings)
    if os.name == "posix":  # become the program, so that its signals and exit status are its own
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, which a launched shell would inherit
        os.execvpe(command[0], command, environment)
    child = subprocess.Popen(command, env=environment)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the console sends Ctrl-C to the program too
    return child.wait()


def _stated(options: list[str], host: Release) -> list[WrittenFor]:
    """An argument of `install` for each option."""
    stated: list[WrittenFor] = []
    said: dict[str | None, str] = {}
    for option in options:
        name, has_name, release = option.rpartition("=")
        stated.append({name: release} if has_name else release)
        Statements().adding(stated[-1], host)
        if said.setdefault(name or None, release) != release:
            raise CompatError(
                f"--written-for gives {name or 'the program'} two releases: {said[name or None]} and {release}."
            )
    return stated


def _has_pin(program: Program, host: Release) -> bool:
    """Whether the program's project has a pin that dates it. It says so, or else why not."""
    pin = find_pin(program.folders)
    if pin is None or (pin.releases.last >= host and not pin.is_exact):
        found = f"{pin.source} allows this transformers" if pin else "found no transformers pin in the project"
        say(f"{found}, so each module is dated by its code; name a release with --written-for")
        return False
    script = Evidence([source_at(Path(program.script))] if program.script else [])
    if finding := failing_import(script, pin.releases):
        say(f"{pin.source} is ruled out by the code's own imports: {finding}")
        return False
    say(f"written for transformers {pin if pin.is_exact else f'{spell_range(pin.releases)} ({pin.source})'}")
    return True
