import json
import shutil
import sys
import venv
from pathlib import Path

import pytest

from tests.support.command import FIXTURES, ROOT, call, kvcompat, write

PROMPT = "5 9 14 3 27 8 8 41 30 12"


@pytest.fixture
def paper(project, old_packages):
    (project / "paper").mkdir()
    shutil.copy(FIXTURES / "paper.py", "paper")
    shutil.copy(ROOT / "examples" / "heavy_hitter.py", "paper")
    write("paper/requirements.txt", "transformers==4.33.0")


@pytest.fixture
def old_python(project, old_packages):
    """A ready environment, which has no kvcompat."""
    venv.create("old", symlinks=True)
    shared = [path for path in sys.path if Path(path).name != "codemods" and not Path(path, "kvcompat").exists()]
    write(next(project.glob("old/lib/*/site-packages")) / "shared.pth", "\n".join([str(old_packages), *shared]))
    return "old/bin/python"


@pytest.mark.usefixtures("paper")
def test_the_old_release_is_the_projects_pin_and_is_built_once():
    result = kvcompat("verify", write("paper/empty.py", ""))
    assert "No model was called on transformers 4.33.0" in result.stdout
    assert "4.33.0 (transformers==4.33.0 in paper/requirements.txt)" in result.stderr
    assert "building" not in result.stderr


@pytest.mark.usefixtures("paper")
def test_migrated_copy_is_run_bare_and_imports_its_own_modules(old_python):
    shutil.copytree("paper", "copy")
    assert call([sys.executable, "-m", "kvcompat_migrate", "copy"]).returncode == 0
    check = "\nprint('ran', heavy_hitter.__file__, 'kvcompat.api' in sys.modules)"
    for folder in ("paper", "copy"):
        write(f"{folder}/main/start.py", (FIXTURES / "paper.py").read_text() + check)

    arguments = "--json", "--python", old_python, "--migrated", "copy", "paper/main/start.py"
    result = kvcompat("verify", *arguments, stdin=PROMPT, PYTHONPATH=f"paper:{ROOT}")
    verdict = json.loads(result.stdout)
    assert (result.returncode, verdict["verdict"], verdict["calls"]) == (0, "same", 12), result.stderr
    first, second = (line for line in result.stderr.splitlines() if line.startswith("tokens:"))
    assert first == second
    assert first.endswith("scores kept: 7")
    assert "paper/heavy_hitter.py False" in result.stderr
    assert "copy/heavy_hitter.py False" in result.stderr


@pytest.mark.usefixtures("old_packages")
def test_a_program_that_calls_kvcompat_runs_bare_and_a_difference_in_its_child_is_found():
    write(
        "main.py",
        """
        import os, subprocess, sys

        if len(sys.argv) == 1:
            sys.exit(subprocess.call(["python", __file__, "child"], env={**os.environ, "PYTHONPATH": "."}))
        import kvcompat

        kvcompat.install(written_for="4.33")
        import torch, transformers

        config = transformers.LlamaConfig(vocab_size=61, hidden_size=64, intermediate_size=8, num_hidden_layers=1)
        model = kvcompat.patch(transformers.LlamaForCausalLM(config))
        print("bridge:", any(name.startswith("kvcompat.bridge") for name in sys.modules))
        model.to(torch.float32 if transformers.__version__ == "4.33.0" else torch.bfloat16)(torch.tensor([[1, 2]]))
        """,
    )
    result = kvcompat("verify", "--against", "4.33", "main.py")
    assert result.returncode == 1, result.stderr
    assert [line for line in result.stderr.splitlines() if line.startswith("bridge")] == [
        "bridge: False",
        "bridge: True",
    ]
    first, old, new, cause = result.stdout.splitlines()
    assert first == "different: call 1 (LlamaForCausalLM) departs in dtype"
    assert old == "  transformers 4.33.0, bare: float32"
    assert new.endswith("through kvcompat: bfloat16")
    assert cause.startswith("  likely cause: dtype")


@pytest.mark.usefixtures("old_packages")
@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("print('nothing')", "No model was called on transformers 4.33.0"),
        ("raise ValueError('no such data')", "ValueError: no such data"),
        ("import os; os.abort()", "failed with signal 6"),
        ("import kvcompat; kvcompat.SinkCache", "has no kvcompat.SinkCache"),
    ],
)
def test_nothing_to_compare(code, reason):
    result = kvcompat("verify", "--json", "--against", "4.33.0", write("main.py", code))
    verdict = json.loads(result.stdout)
    assert (result.returncode, verdict["verdict"]) == (2, "not compared")
    assert reason in verdict["reason"]


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ("main.py", "no transformers pin"),
        ("--against latest main.py", "not a transformers release"),
        ("--against 4.33.0 missing.py", "no file or command named"),
        ("--against 4.33.0 --with=-e. main.py", "is not a requirement"),
        ("--python nowhere main.py", "no Python at"),
        ("--python false main.py", "is not a Python"),
        (f"--python {sys.executable} --against 4.33.0 main.py", "not 4.33.0"),
        ("--against 4.33.0 --migrated nowhere main.py", "no migrated script"),
        ("--against 4.33.0 --migrated .git main.py", "holds no copy of main.py"),
    ],
)
def test_wrong_calls(arguments, reason):
    write("main.py", "")
    result = kvcompat("verify", *arguments.split())
    assert result.returncode == 2
    assert reason in result.stdout


@pytest.mark.usefixtures("old_packages")
def test_the_command_itself_imports_neither_torch_nor_transformers():
    code = (
        "import sys; from kvcompat.cli.main import main; main(['verify', '--against', '4.33.0', 'main.py']); "
        "print({'torch', 'transformers'} & set(sys.modules))"
    )
    write("main.py", "")
    assert call([sys.executable, "-c", code]).stdout.splitlines()[-1] == "set()"


def test_both_runs_read_the_same_input_even_if_it_never_ends():
    code = """
        import os, sys
        from kvcompat.cli.processes import SharedInput, execute

        source = SharedInput()
        for size in (10, 300_000, 20):
            reader = f"import sys; print(sys.stdin.read({size})[-10:].split())"
            execute([sys.executable, "-c", reader], os.environ, source)
    """
    result = call(["sh", "-c", f"seq -w 0 999999999 | {sys.executable} {write('main.py', code)}"])
    assert result.stderr.split() == ["['000000000']", "['000029999']", "['000000001']"]
