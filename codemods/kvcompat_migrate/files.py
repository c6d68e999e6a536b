"""Turn a file into Python code and back, changing no byte that the rewrite did not."""

import io
import os
import shutil
import stat
import tempfile
import tokenize
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from kvcompat_migrate.notebook import Notebook

MAX_CODE_BYTES = 2_000_000
MAX_NOTEBOOK_BYTES = 100_000_000

#: All that a bad file can raise on its way to a syntax tree. The parser reports deep nesting as the last two.
UNREADABLE = (OSError, SyntaxError, ValueError, RecursionError, MemoryError)


class Document(Protocol):
    code: str

    def encode(self, code: str) -> bytes: ...

    def locate(self, code: str, line: int) -> tuple[int | None, int]:
        """The cell, if there are cells, and the line in it."""

    def sections(self, code: str) -> list[tuple[int | None, str]]:
        """The text as its author sees it, cell by cell."""


class Script:
    def __init__(self, data: bytes) -> None:
        self._encoding = tokenize.detect_encoding(io.BytesIO(data).readline)[0]
        self.code = data.decode(self._encoding)

    def encode(self, code: str) -> bytes:
        return code.encode(self._encoding)

    def locate(self, code: str, line: int) -> tuple[int | None, int]:
        return None, line

    def sections(self, code: str) -> list[tuple[int | None, str]]:
        return [(None, "\ufeff" * (self._encoding == "utf-8-sig") + code)]


def size_limit(path: Path) -> int:
    return MAX_NOTEBOOK_BYTES if path.suffix == ".ipynb" else MAX_CODE_BYTES


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise ValueError(f"larger than the limit of {limit // 1_000_000} MB")


def decode(data: bytes, path: Path) -> Document:
    _check_size(len(data), size_limit(path))
    document: Document = Notebook(data) if path.suffix == ".ipynb" else Script(data)
    _check_size(len(document.code), MAX_CODE_BYTES)
    return document


def read(path: Path) -> Document:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise ValueError("not a regular file")
    _check_size(status.st_size, size_limit(path))
    return decode(path.read_bytes(), path)


def write(path: Path, data: bytes, modified: int | None) -> None:
    """Atomically, through any symlink, keeping the mode and owner. `modified` is its mtime from before it was read.

    None stands for a file that did not exist.
    """
    if modified is None:
        with path.open("xb") as stream:
            stream.write(data)
        return
    real, status = path.resolve(), path.stat()
    if status.st_mtime_ns != modified:
        raise OSError("the file changed during the run")
    if not os.access(real, os.W_OK):  # replacing it would only need a writable folder
        raise PermissionError("the file is read-only")
    descriptor, draft = tempfile.mkstemp(dir=real.parent, prefix=".kvcompat-")
    try:
        with os.fdopen(descriptor, "wb") as stream:
            stream.write(data)
            stream.flush()
            os.fsync(descriptor)
        with suppress(PermissionError, AttributeError):  # only root may, and only on POSIX
            os.chown(draft, status.st_uid, status.st_gid)
        shutil.copymode(real, draft)
        os.replace(draft, real)
    finally:
        Path(draft).unlink(missing_ok=True)
