import os
import shlex
import signal
import subprocess
import sys

import pytest

from tests.support.command import KVCOMPAT, ROOT, call, kvcompat, write

RUN = "run", "--written-for", "4.33"
ABOUT = """
    import sys
    print(sys.argv, sys.path, __name__, __file__, __spec__ and __spec__.name, sys.stdin.read())
    print([name for name in sys.modules if name.split(".")[0] in ("torch", "transformers", "numpy", "packaging")])
    raise SystemExit(7)
"""


@pytest.mark.parametrize("program", [["tool/__main__.py"], ["tool"], ["-m", "tool"]])
def test_the_program_sees_what_it_would_under_python(program):
    write("tool/__main__.py", ABOUT)
    words = [*program, "a b", "--explain", "-m", "x", "--", "-h", "--written", "$HOME", ""]
    ours, plain = kvcompat(*RUN, *words, stdin="text"), call([sys.executable, *words], stdin="text")
    assert (ours.returncode, ours.stdout, ours.stderr) == (7, plain.stdout, "")


def test_a_traceback_is_the_programs_own():
    write("main.py", "1 / 0")
    ours, plain = kvcompat(*RUN, "main.py"), call([sys.executable, "main.py"])
    assert (ours.returncode, ours.stderr) == (1, plain.stderr)


@pytest.mark.parametrize(("handling", "status"), [("print('caught')", 0), ("raise", -signal.SIGINT)])
def test_ctrl_c(handling, status):
    write("main.py", f"import time\ntry: print(flush=True); time.sleep(60)\nexcept KeyboardInterrupt: {handling}")
    with subprocess.Popen(
        [*KVCOMPAT, *RUN, "--explain", "main.py"],
        stdout=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job starts with it ignored
    ) as child:
        child.stdout.readline()
        child.send_signal(signal.SIGINT)
        assert child.wait() == status


def test_an_existing_sitecustomize_still_runs():
    write("site/sitecustomize.py", "print('customised'); MARK = 1")
    write("main.py", "import sitecustomize; print(sitecustomize.MARK)")
    assert kvcompat(*RUN, "main.py", PYTHONPATH=f"site{os.pathsep}{ROOT}").stdout.split()[-2:] == ["customised", "1"]


@pytest.mark.parametrize(
    "first_import", ["import accelerate", "import kvcompat.helpers", "import kvcompat; kvcompat.install()"]
)
def test_settings_made_before_the_imports_are_obeyed_and_the_pin_is_used(first_import, project):
    write("requirements.txt", "transformers==4.33.0")
    write(
        "scripts/main.py",
        f"""
        import os
        os.environ["HF_HOME"] = "{project}/hub"
        {first_import}
        from transformers.models.llama.modeling_llama import _make_causal_mask
        from huggingface_hub import constants
        from kvcompat.dating.callers import caller_date
        print(constants.HF_HOME, caller_date().release)
        """,
    )
    result = kvcompat("run", "scripts/main.py")
    assert result.stdout.strip() == f"{project}/hub (4, 33)", result.stderr
    assert "written for transformers 4.33.0 (transformers==4.33.0 in requirements.txt)" in result.stderr


def test_children_are_bridged_and_explained_with_no_pin():
    write(
        "main.py",
        """
        import multiprocessing

        def work():
            from tests.support.models import old_code, tiny, tokens

            model = tiny()
            print("stock", model(tokens(9)).past_key_values[0][0].shape[2])
            print("evicting", old_code("heavy_hitter").convert(model)(tokens(9)).past_key_values[0][0].shape[2])

        if __name__ == "__main__":
            child = multiprocessing.get_context("spawn").Process(target=work)
            child.start()
            child.join()
        """,
    )
    result = kvcompat("run", "--explain", "-m", "torch.distributed.run", "--nproc-per-node=1", "main.py")
    assert result.stdout.splitlines() == ["stock 9", "evicting 7"], result.stderr
    assert "found no transformers pin" in result.stderr
    assert result.stderr.count("kvcompat: LlamaForCausalLM on transformers") == 2
    assert "tuple convention" in result.stderr


def test_a_launcher_can_be_named():
    write("job.sh", f"{sys.executable} -c \"import sys; print('kvcompat.cli.inside' in sys.modules)\"; exit 3")
    result = kvcompat(*RUN, "sh", "job.sh")
    assert (result.returncode, result.stdout) == (3, "True\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run", "Name a script"),
        ("run -m", "Name a script"),
        ("run gone.py", "no file"),
        ("run --written-for old -m x", "'old'"),
        ("run --on old -m x", "'old'"),
        ("run --on 4.33 --written-for 4.33 -m x", "leave out --written-for"),
        ("run --with peft -m x", "name that with --on"),
    ],
)
def test_wrong_calls(arguments, message):
    result = kvcompat(*arguments.split())
    assert result.returncode == 2
    assert message in result.stderr


def test_packages_are_dated_by_name_and_explained():
    write("paper/__init__.py", "")
    write("paper/loop.py", "def emptied(cache):\n    cache.crop(0)\n    return cache.get_seq_length()")
    write(
        "main.py",
        """
        import torch, transformers
        from paper.loop import emptied
        sizes = dict(vocab_size=9, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2)
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
        cache = transformers.DynamicCache()
        model(torch.tensor([[1, 2, 3]]), cache=cache)
        cache.crop(0)
        print(cache.get_seq_length(), emptied(cache))
        """,
    )
    result = kvcompat("run", "--explain", "--written-for", "paper=4.44", "main.py")
    assert result.stdout.split() == ["3", "0"], result.stderr
    assert "date of paper: 4.44 (written_for['paper'])" in result.stderr
    assert "'4.99'" in kvcompat("run", "--written-for", "paper=4.99", "main.py").stderr


def test_flash_attn_is_emulated_even_before_transformers_is_imported():
    write("main.py", "from flash_attn import flash_attn_func\nprint(flash_attn_func.__name__)")
    assert "No module named 'flash_attn'" in kvcompat(*RUN, "main.py").stderr
    assert kvcompat(*RUN, "--emulate-flash-attn", "main.py").stdout == "flash_attn_func\n"


@pytest.mark.usefixtures("old_packages")
def test_a_refusal_names_a_command_that_runs_the_program_on_its_own_release():
    write("requirements.txt", "transformers==4.33.0")
    write(
        "my paper/main.py",
        """
        import sys, flash_attn, kvcompat, torch, transformers

        kvcompat.install()
        config = transformers.GPT2Config(vocab_size=9, n_embd=8, n_layer=1, n_head=2, add_cross_attention=True)
        model = kvcompat.patch(transformers.GPT2LMHeadModel(config))
        cache = model(torch.tensor([[1, 2]]), encoder_hidden_states=torch.ones(1, 3, 8)).past_key_values
        print(transformers.__version__, type(cache).__name__, "kvcompat.api" in sys.modules, sys.argv[1:])
        sys.exit(7)
        """,
    )
    refused = kvcompat("run", "--emulate-flash-attn", "my paper/main.py", "secret")
    condition, command = refused.stderr.splitlines()[-1].split(": ")
    assert (condition, "secret" in command) == ("If the program works on transformers 4.33.0", False)
    result = kvcompat(*shlex.split(command)[1:], "--on")
    assert (result.returncode, result.stdout) == (7, "4.33.0 tuple False ['--on']\n"), result.stderr
