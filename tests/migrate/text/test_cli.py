import json
import os
import subprocess
import sys

import pytest

from kvcompat.history.releases import NEWEST
from kvcompat_migrate import delivery, files, report, settings
from kvcompat_migrate.rules import RULES
from tests.support.rewriting import NEW_CALLER, OLD_CALLER, ROOT

LEFT = "import transformers\ncache = transformers.SinkCache(8, 2)\n"


def python(*arguments, **options):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "codemods")])}
    return subprocess.run([sys.executable, *arguments], capture_output=True, env=environment, **options)


def test_exit_status(project, command):
    root = project({"a.py": OLD_CALLER, "left.py": LEFT})
    assert [command(flag, "a.py").status for flag in ("--check", "--diff")] == [1, 1]
    assert (root / "a.py").read_text() == OLD_CALLER
    assert [command("a.py").status, command("--check", "a.py").status] == [0, 0]
    assert (root / "a.py").read_text() == NEW_CALLER
    assert [command("left.py").status, command("left.py").status] == [1, 1]
    assert (root / "left.py").read_text().count("# TODO(kvcompat)") == 1


def test_there_is_always_a_summary(project, command):
    project({"a.py": "x = 1\n"})
    assert (
        command(".").err == "1 file checked for transformers 5.27: 0 changed, 0 places left for a person, 0 errors.\n"
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name a file"),
        (["--target", "4.55", "."], "4.56 or later"),
        (["--target", "new", "."], "not a version"),
        (["--only", "tuple-read", "."], "did you mean tuple-reads"),
        (["--jobs", "0", "."], "at least 1"),
        (["-", "."], "cannot be combined"),
        (["missing.py"], "missing.py: error: No such file"),
    ],
)
def test_a_wrong_call(project, command, arguments, message):
    result = command(*arguments)
    assert result.status == 2
    assert message in result.err


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"def broken(:\n", "syntax error on line 1"),
        (b"x = 1\n\n\n# \xff\n", "can't decode"),
        (b"x = '\0'\n", "null bytes"),
        (b"past_key_values = " + b"1 + " * 50_000 + b"1\n", "nested too deeply"),
        (b"#" * (files.MAX_CODE_BYTES + 1), "larger than the limit of 2 MB"),
    ],
    ids=["syntax", "encoding", "null", "deep", "large"],
)
def test_a_bad_file_is_named_and_the_run_goes_on(project, command, content, message):
    root = project({"a.py": content, "b.py": OLD_CALLER})
    result = command(".")
    assert result.status == 2
    assert "a.py: error: " in result.err
    assert message in result.err
    assert ((root / "a.py").read_bytes(), (root / "b.py").read_text()) == (content, NEW_CALLER)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("[2]\n", "[2]\r\n").encode(),
        lambda text: text.encode("utf-8-sig"),
        lambda text: f"# coding: latin-1\n{text}# é\n".encode("latin-1"),
        lambda text: text.rstrip().encode(),
    ],
    ids=["crlf", "mixed", "bom", "latin-1", "no-final-newline"],
)
def test_bytes_survive(project, command, save):
    root = project({"a.py": save(OLD_CALLER)})
    command(".")
    assert (root / "a.py").read_bytes() == save(NEW_CALLER)


def test_mode_and_links_survive(project, command):
    root = project({"real/a.txt": OLD_CALLER})
    (root / "real/a.txt").chmod(0o754)
    (root / "link.py").symlink_to("real/a.txt")
    assert command("link.py", "real/a.txt").status == 0
    assert (root / "link.py").is_symlink()
    assert (root / "real/a.txt").read_text() == NEW_CALLER
    assert (root / "real/a.txt").stat().st_mode & 0o777 == 0o754


def test_a_failed_write_loses_nothing(project, command, monkeypatch):
    def fail(descriptor):
        raise OSError(28, "No space left on device")

    root = project({"a.py": OLD_CALLER})
    monkeypatch.setattr(os, "fsync", fail)
    assert "not written: No space left" in command(".").err
    assert (root / "a.py").read_text() == OLD_CALLER
    assert sorted(path.name for path in root.iterdir()) == [".git", "a.py"]


def test_an_edit_made_during_the_run_is_not_overwritten(project, command, monkeypatch):
    def edit_meanwhile(*arguments):
        (root / "a.py").write_text("edited")
        os.utime(root / "a.py", (1, 1))
        return []

    root = project({"a.py": OLD_CALLER})
    monkeypatch.setattr(delivery, "pins", edit_meanwhile)
    assert "changed during the run" in command(".").err
    assert (root / "a.py").read_text() == "edited"


def test_a_read_only_file_is_not_replaced(project, command, monkeypatch):
    project({"a.py": OLD_CALLER})
    monkeypatch.setattr(os, "access", lambda path, mode: False)  # chmod would not stop root
    assert "read-only" in command(".").err


def test_folders_honour_ignores_and_skip_environments(project, command):
    names = ["src/a.py", "src/made.py", "src/kept_pb.py", "src/x_pb.py", "build/b.py", "env/lib/c.py", "old/d.py"]
    settings = '[tool.kvcompat-migrate]\nexclude = ["old/"]\n'
    ignores = {".gitignore": "build/\n*_pb.py\n", "src/.gitignore": "made.py\n!kept_pb.py\n", "env/pyvenv.cfg": ""}
    ignores |= {"env/bin/python": "", "src/pyvenv.cfg": ""}  # the second is a stray one
    project({**dict.fromkeys(names, OLD_CALLER), **ignores, "pyproject.toml": settings})

    def found(path):
        return [entry["path"] for entry in json.loads(command("--check", "--format", "json", path).out)["files"]]

    assert found(".") == found("src") == ["src/a.py", "src/kept_pb.py"]
    assert found("build") == ["build/b.py"]
    assert found("old/d.py") == []


def test_settings_and_the_flags_that_override_them(project, command):
    project(
        {"a.py": OLD_CALLER, "pyproject.toml": '[tool.kvcompat-migrate]\ntarget = "4.57"\nskip = ["tuple-passing"]\n'}
    )
    result = command("--check", ".", target=())
    assert (result.status, "transformers 4.57" in result.err) == (0, True)
    assert command("--check", "--only", "tuple-passing,todo", ".").status == 1
    assert command("--check", "--only", "todo", ".").status == 0


@pytest.mark.parametrize(
    ("line", "message"), [("target = 5.3", "a string"), ("tagret = ''", "unknown"), ("=", "line 2")]
)
def test_bad_settings(project, command, line, message):
    project({"pyproject.toml": f"[tool.kvcompat-migrate]\n{line}\n"})
    result = command(".")
    assert result.status == 2
    assert message in result.err


@pytest.mark.parametrize(("installed", "target"), [("5.3.0", (5, 3)), ("4.33.0", NEWEST)])
def test_the_default_target(monkeypatch, installed, target):
    monkeypatch.setattr(settings.metadata, "version", lambda name: installed)
    assert settings.default_target() == target


def test_the_diff_applies(project, command):
    root = project({"a.py": OLD_CALLER.rstrip()})
    subprocess.run(["git", "apply", "-p0"], input=command("--diff", ".").out.encode(), check=True)
    assert (root / "a.py").read_text() == NEW_CALLER.rstrip()


def test_the_diff_is_coloured_on_a_terminal(project, command, monkeypatch):
    project({"a.py": OLD_CALLER})
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert "\x1b[32m+@takes_pairs" in command("--diff", ".").out


def test_json(project, command):
    project({"left.py": LEFT, "bad.py": "("})
    content = json.loads(command("--format", "json", ".").out)
    assert content["summary"] == {"checked": 2, "changed": 1, "left": 1, "errors": 1}
    assert [(place["line"], place["rule"]) for place in content["files"][1]["left"]] == [(3, "sink-cache")]


def test_a_file_name_cannot_start_a_github_command(project, command):
    project({"a,b\n::error::x.py": LEFT})
    line = command("--check", "--format", "github", ".").out.splitlines()[-1]
    assert line.startswith("::warning file=a%2Cb%0A%3A%3Aerror%3A%3Ax.py,line=2,")


def test_a_long_run_shows_progress(project, command, monkeypatch):
    project({"a.py": "", "b.py": ""})
    monkeypatch.setattr(report, "_QUIET_SECONDS", 0)
    assert command(".").err.startswith("1/2 files\n")


def test_list_rules(command):
    assert [line.split()[0] for line in command("--list-rules").out.splitlines()] == [rule.name for rule in RULES]


def test_several_processes(project):
    root = project({f"{name}.py": OLD_CALLER for name in "abc"})
    assert python("-m", "kvcompat_migrate", "--jobs", "2", ".").returncode == 0
    assert {path.read_text() for path in root.glob("*.py")} == {NEW_CALLER}


@pytest.mark.parametrize(
    ("given", "back", "status"), [(OLD_CALLER, NEW_CALLER, 0), ("x = 1", "x = 1", 0), ("(", "(", 2)]
)
def test_standard_input(project, given, back, status):
    result = python("-m", "kvcompat_migrate", "-", input=given.encode())
    assert (result.stdout.decode(), result.returncode) == (back, status)


def test_nothing_heavy_and_nothing_of_the_users_is_imported(project):
    project({"a.py": f"import b\n{OLD_CALLER}", "b.py": "raise SystemExit(9)"})
    script = "import sys, kvcompat_migrate.cli as cli; cli.main(['.'])"
    script += "; print({'torch', 'transformers', 'a', 'b'} & {*sys.modules})"
    assert python("-c", script).stdout.splitlines()[-1] == b"set()"


@pytest.mark.parametrize(
    ("call", "release", "reason"),
    [
        ("model.generate(ids)", "4.46", "20 tokens in all"),
        ("model.generate(ids)", "4.47", None),
        ("model.generate(ids, max_new_tokens=5)", "4.46", None),
        ("model.generate(ids, max_new_tokens=5, num_beams=3)", "4.35", "no longer counts the prompt"),
        ("model.generate(ids, max_new_tokens=5, num_beams=3)", "4.36", None),
        ("pipeline('text-generation', model=model)(text)", "4.51", "settings of its own"),
        ("pipeline('text-generation', model=model)(text, do_sample=False, max_new_tokens=5)", "4.51", None),
    ],
)
def test_a_changed_default_of_generation_is_reported(project, command, call, release, reason):
    root = project({"a.py": f"from transformers import pipeline\nmodel = Mine.from_pretrained(name)\n{call}\n"})
    status = command("--written-for", release, ".").status
    text = (root / "a.py").read_text()
    assert (status != 0, "raise" in text) == (bool(reason),) * 2
    assert reason is None or reason in text


def test_a_pipeline_keeps_its_dtype(project, command):
    root = project({"a.py": "from transformers import pipeline\npipeline('fill-mask', model='name')\n"})
    assert command("--written-for", "4.52", ".").status == 0
    assert "model='name', dtype=\"float32\")" in (root / "a.py").read_text()
