"""`kvcompat run`."""

import os
import signal
import subprocess

from kvcompat.cli.inside.settings import Setting, with_settings
from kvcompat.cli.pins import find_pin
from kvcompat.cli.processes import say
from kvcompat.cli.program import Program
from kvcompat.release import parse


def run(program: Program, written_for: str | None, explains: bool) -> int:
    if written_for is not None:
        parse(written_for)
    elif pin := find_pin(program.folders):
        written_for = pin.version
        say(f"written for transformers {pin}")
    else:
        say(
            "found no transformers pin in the project, so the old release's defaults, such as float32, do "
            "not apply; name it with --written-for"
        )
    settings = {Setting.BRIDGE: "1", Setting.WRITTEN_FOR: written_for or "", Setting.EXPLAIN: "1" if explains else ""}
    command, environment = program.command(), with_settings(os.environ, settings)
    if os.name == "posix":  # become the program, so that its signals and exit status are its own
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, which a launched shell would inherit
        os.execvpe(command[0], command, environment)
    child = subprocess.Popen(command, env=environment)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the console sends Ctrl-C to the program too
    return child.wait()
