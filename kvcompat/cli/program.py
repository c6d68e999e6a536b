"""The program that the user named."""

import os
import shutil
import sys
from dataclasses import dataclass, replace
from enum import Enum, auto
from pathlib import Path

from kvcompat.errors import CompatError


class ProgramKind(Enum):
    SCRIPT = auto()
    MODULE = auto()
    COMMAND = auto()  # a launcher, such as torchrun or bash


@dataclass(frozen=True)
class Program:
    kind: ProgramKind
    name: str
    arguments: tuple[str, ...]

    @classmethod
    def named(cls, module: list[str] | None, words: list[str]) -> "Program":
        """From what follows `-m`, if it was given, and the rest of the command line."""
        words = [*module, *words] if module is not None else words[words[:1] == ["--"] :]
        if not words:
            raise CompatError("Name a script, or a module after -m.")
        name, arguments = words[0], tuple(words[1:])
        if module is not None:
            return cls(ProgramKind.MODULE, name, arguments)
        if shutil.which(name) and not os.path.isfile(name):
            return cls(ProgramKind.COMMAND, name, arguments)
        if name != "-" and not os.path.exists(name):
            raise CompatError(f"There is no file or command named {name!r}.")
        return cls(ProgramKind.SCRIPT, name, arguments)

    def command(self, python: str = sys.executable) -> list[str]:
        start = {ProgramKind.SCRIPT: [python], ProgramKind.MODULE: [python, "-m"], ProgramKind.COMMAND: []}[self.kind]
        return [*start, self.name, *self.arguments]

    @property
    def script(self) -> str | None:
        """The script, or the one that a launcher is given."""
        if self.kind is ProgramKind.SCRIPT:
            return self.name
        is_launcher = self.kind is ProgramKind.COMMAND or self.name.startswith(("torch.", "accelerate."))
        scripts = (word for word in self.arguments if word.endswith((".py", ".sh")) and os.path.isfile(word))
        return next(scripts, None) if is_launcher else None

    @property
    def folders(self) -> list[Path]:
        """Where its project may be, likeliest first."""
        script = Path(self.script or ".").resolve()
        return [script if script.is_dir() else script.parent, Path.cwd()]

    def with_script(self, path: Path) -> "Program":
        if self.kind is ProgramKind.SCRIPT:
            return replace(self, name=str(path))
        return replace(self, arguments=tuple(str(path) if word == self.script else word for word in self.arguments))
