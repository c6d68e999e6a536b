import gc
from types import SimpleNamespace

import pytest

from kvcompat_migrate.cli import main


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Write files, by name, into a new repository that is the working directory."""
    (tmp_path / ".git").mkdir()
    monkeypatch.chdir(tmp_path)

    def write(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path

    return write


@pytest.fixture
def command(capsys):
    def run(*arguments, target=("--target", "5.27")):
        thresholds = gc.get_threshold()
        try:
            status = main([*target, *map(str, arguments)])
        except SystemExit as stop:
            status = stop.code
        gc.set_threshold(*thresholds)
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return run
