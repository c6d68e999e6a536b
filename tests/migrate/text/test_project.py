"""What a run does with the files around the code: dates, requirement files and vendored helpers."""

import ast
import builtins
import symtable

import libcst
import pytest
from libcst.codemod import CodemodContext

from kvcompat_migrate import vendor
from kvcompat_migrate.command import Migrate
from tests.support.rewriting import NEW_CALLER, OLD_CALLER, ROOT

POLICY = "def trim(past_key_values):\n    return [(k[:, :, 1:], v[:, :, 1:]) for k, v in past_key_values]\n"
REUSE = "import transformers\npast = model(x).past_key_values\nfor y in ys:\n    model(y, past_key_values=past)\n"


def test_a_file_that_never_names_transformers_is_tied_to_it_by_its_importer(project, command):
    root = project({"policy.py": POLICY})
    assert "nothing ties its cache to transformers" in command(".").err
    assert (root / "policy.py").read_text() == POLICY
    project({"loop.py": "import transformers\nfrom policy import trim\n"})
    assert command("policy.py").status == 0
    assert "@takes_pairs" in (root / "policy.py").read_text()


@pytest.mark.parametrize(("pin", "written"), [("4.41.2", 'old_call(model, "4.41")(y'), ("4.57.1", "(y, cache=past)")])
def test_the_pin_says_what_a_reused_cache_means(project, command, pin, written):
    root = project({"a.py": REUSE, "requirements.txt": f"transformers=={pin}\n"})
    assert command(".").status == 0
    assert written in (root / "a.py").read_text()
    assert command("--check", ".").status == 0


def test_a_doubt_leaves_the_code_and_the_pin_for_a_second_run(project, command):
    root = project({"a.py": REUSE, "requirements.txt": "transformers>=4.33\n"})
    assert command(".").status == 1
    assert (root / "requirements.txt").read_text() == "transformers>=4.33\n"
    lines = (root / "a.py").read_text().splitlines(keepends=True)
    assert "".join(line for line in lines if "TODO" not in line) == REUSE
    project({"a.py": REUSE})
    assert command("--written-for", "4.41", ".").status == 0


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        (
            "requirements.txt",
            "a\ntransformers[torch]==4.33.0  # b\n",
            "a\ntransformers[torch]>=5.27  # b\nkvcompat>=0.4\n",
        ),
        ("requirements.txt", "transformers>=4.3, <4.35\r\n", "transformers>=5.27\r\nkvcompat>=0.4\r\n"),
        (
            "requirements.txt",
            "sentence-transformers==2\ntransformers",
            "sentence-transformers==2\ntransformers>=5.27\nkvcompat>=0.4",
        ),
        ("environment.yml", "- pip:\n  - transformers==4.33\n", "- pip:\n  - transformers>=5.27\n  - kvcompat>=0.4\n"),
        (
            "setup.py",
            "f(a=['transformers'], b=['transformers<4.35'])",
            "f(a=['transformers'], b=['transformers>=5.27', 'kvcompat>=0.4'])",
        ),
        ("pyproject.toml", 'dependencies = ["transformers"]', 'dependencies = ["transformers>=5.27", "kvcompat>=0.4"]'),
        ("pyproject.toml", 'transformers = "^4.33"\n', 'transformers = ">=5.27"\nkvcompat = ">=0.4"\n'),
    ],
)
def test_requirements_ask_for_the_target_and_the_helpers(project, command, name, old, new):
    root = project({"src/a.py": OLD_CALLER, name: old})
    assert command(".").status == 0
    assert (root / name).read_bytes().decode() == new
    assert command("--check", ".").status == 0


@pytest.mark.parametrize("arguments", [["a.py"], ["--skip", "todo", "."], ["--check", "."]])
def test_a_partial_run_keeps_the_pin(project, command, arguments):
    root = project({"a.py": OLD_CALLER, "requirements.txt": "transformers==4.33.0\n"})
    command(*arguments)
    assert (root / "requirements.txt").read_text() == "transformers==4.33.0\n"


def test_vendoring_writes_only_what_is_used_and_adds_no_requirement(project, command):
    root = project({"modeling_a.py": OLD_CALLER, "requirements.txt": "transformers==4.33.0\n"})
    assert command("--vendor", ".").status == 0
    assert "from .kvcompat_helpers import takes_pairs" in (root / "modeling_a.py").read_text()
    written = (root / "kvcompat_helpers.py").read_text()
    assert ("def takes_pairs" in written, "def old_attention" in written) == (True, False)
    assert (root / "requirements.txt").read_text() == "transformers>=5.27\n"
    assert command("--check", "--vendor", ".").status == 0


def test_vendoring_spares_a_file_of_the_same_name(project, command):
    root = project({"a.py": OLD_CALLER, "kvcompat_helpers.py": "mine = 1\n"})
    assert command("--vendor", ".").status == 2
    assert (root / "kvcompat_helpers.py").read_text() == "mine = 1\n"


def test_all_the_helpers_can_stand_alone():
    exported = ast.literal_eval(ast.parse((ROOT / "kvcompat/helpers/__init__.py").read_text()).body[-1].value)
    code = vendor.bundle(exported)
    homes = {
        getattr(it, "module", None) or it.names[0].name for it in ast.walk(ast.parse(code)) if hasattr(it, "names")
    }
    assert not any(home.startswith("kvcompat") for home in homes)
    tables = [symtable.symtable(code, "bundle", "exec")]
    defined = {it.get_name() for it in tables[0].get_symbols() if it.is_assigned() or it.is_imported()}
    for table in tables:
        tables += table.get_children()
    used = {it.get_name() for table in tables for it in table.get_symbols() if it.is_global()}
    assert {*used, *exported} - defined - vars(builtins).keys() <= {"__class__"}


def test_as_a_libcst_command():
    context = CodemodContext()
    assert Migrate(context, target="5.27").transform_module(libcst.parse_module(OLD_CALLER)).code == NEW_CALLER
    Migrate(context, target="5.27").transform_module(libcst.parse_module(REUSE))
    assert "[cache-reuse]" in context.warnings[0]
