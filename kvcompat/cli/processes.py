"""Running the program and pip. What they print goes to standard error, which leaves standard output to the verdict."""

import contextlib
import os
import subprocess
import sys
import tempfile
import textwrap
import threading
from collections.abc import Mapping
from typing import IO, NamedTuple

_CHUNK = 1 << 16
_KEPT_LINES = 6
_PATIENCE = 3  # seconds


def say(message: str) -> None:
    print(f"kvcompat: {message}", file=sys.stderr, flush=True)


class Ending(NamedTuple):
    status: int
    last_lines: str


class SharedInput:
    """Gives each run the same standard input. It is read only as a run takes it, since it may never end."""

    def __init__(self) -> None:
        self._kept = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._keeping, self._reading = threading.Lock(), threading.Lock()

    def feed(self, pipe: IO[bytes]) -> None:
        with contextlib.suppress(OSError), pipe:  # the run has ended, or there is no standard input
            offset = 0
            while chunk := self._at(offset) or self._more(offset):
                offset += pipe.write(chunk)

    def _at(self, offset: int) -> bytes:
        with self._keeping:
            self._kept.seek(offset)
            return self._kept.read(_CHUNK)

    def _more(self, offset: int) -> bytes:
        with self._reading:  # the feeder of an earlier run may still be waiting for input, and will keep what it gets
            if not self._at(offset):
                chunk = os.read(0, _CHUNK)
                with self._keeping:
                    self._kept.seek(0, os.SEEK_END)
                    self._kept.write(chunk)
            return self._at(offset)


def execute(command: list[str], environment: Mapping[str, str], source: SharedInput | None = None) -> Ending:
    stdin = subprocess.PIPE if source else None
    child = subprocess.Popen(command, env=environment, stdin=stdin, stdout=2, stderr=subprocess.PIPE, bufsize=0)
    errors = bytearray()
    relay = threading.Thread(target=_relay, args=(child.stderr, errors), daemon=True)
    try:
        relay.start()
        if source:
            threading.Thread(target=source.feed, args=(child.stdin,), daemon=True).start()
        child.wait()
        relay.join(_PATIENCE)
        if relay.is_alive() and not child.returncode:  # they may yet call a model
            say("waiting for the processes that the program left running")
            relay.join()
    finally:
        _stop(child)
    lines = errors.decode(errors="replace").strip().splitlines()[-_KEPT_LINES:]
    return Ending(child.returncode, textwrap.indent("\n".join(lines), "    "))


def _relay(pipe: IO[bytes], tail: bytearray) -> None:
    with pipe:
        while chunk := pipe.read(_CHUNK):
            tail[:] = (tail + chunk)[-_CHUNK:]
            with contextlib.suppress(OSError):
                sys.stderr.buffer.write(chunk)
                sys.stderr.buffer.flush()


def _stop(child: subprocess.Popen[bytes]) -> None:
    """After Ctrl-C, which the child has probably had too."""
    for ask in (child.poll, child.terminate, child.kill):
        ask()
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(_PATIENCE)
