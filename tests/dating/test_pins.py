import pytest

from kvcompat import CompatError
from kvcompat.dating.pins import find_pin
from tests.support.projects import write


def version(folder):
    pin = find_pin([folder])
    return pin and pin.version


@pytest.mark.parametrize(
    ("line", "wanted"),
    [
        ("transformers==4.33.0", "4.33.0"),
        ("  Transformers [torch, sentencepiece] == 4.33.0\t# for the paper", "4.33.0"),
        ("transformers==4.33.0 \\\n    --hash=sha256:abc \\\n    --hash=sha256:def", "4.33.0"),
        ("transformers==4.34.0.dev0", "4.34.0"),
        ("transformers==4.33.*", "4.33"),
        ("transformers~=4.33.1", "4.33.1"),
        ("transformers>=4.36, <5", "4.36"),
        ("transformers<4.36", "4.35"),
        ("transformers>=4.0,<=4.40.2", "4.40.2"),
        ("transformers<5", "4.57"),
        ("transformers==4.20; python_version < '3'\ntransformers==4.33.0; python_version >= '3'", "4.33.0"),
        ("git+https://example.org/hf/transformers.git@v4.31.0#egg=transformers", "4.31.0"),
        ("transformers @ git+https://example.org/hf/transformers@v4.31.0", "4.31.0"),
        ("transformers", None),
        ("transformers>=4.0", None),
        ("# transformers==4.33.0", None),
        ("sentence-transformers==2.2.2\ntransformers-stream-generator==0.0.4\ntransformers_x==1.0", None),
    ],
)
def test_requirements(project, line, wanted):
    write("requirements.txt", f"torch\n{line}\n")
    assert version(project) == wanted


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("pyproject.toml", '[project]\nkeywords = ["transformers"]\ndependencies = ["transformers==4.33.0"]'),
        ("pyproject.toml", '[tool.poetry.dependencies]\ntransformers = "^4.33.0"'),
        ("pyproject.toml", '[tool.poetry.dependencies]\ntransformers = { version = "4.33.0", extras = ["torch"] }'),
        ("setup.py", 'setup(install_requires=["torch", "transformers==4.33.0"])  # "transformers==4.1.0"'),
        ("setup.cfg", "[options]\ninstall_requires =\n    transformers==4.33.0"),
        ("environment.yml", "dependencies:\n  - huggingface::transformers=4.33.0=py_0"),
        ("environment.yml", "dependencies:\n  - pip:\n      - 'transformers==4.33.0'"),
        ("requirements/base.txt", "transformers==4.33.0"),
        ("Pipfile", '[packages]\ntransformers = "==4.33.0"'),
    ],
)
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_other_files(project, name, text, encoding, newline):
    write(name, "").write_text(text, encoding, newline=newline)
    assert version(project) == "4.33.0"


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_files_saved_on_windows(project, encoding):
    write("requirements.txt", "").write_text("transformers==4.33.0\n# café\n", encoding, newline="\r\n")
    assert version(project) == "4.33.0"


def test_included_files_are_followed_once(project):
    write("requirements.txt", "-r deps/all.txt\n-r missing.txt")
    write("deps/all.txt", "-r ../requirements.txt\ntransformers==4.33.0")
    assert version(project) == "4.33.0"


def test_the_nearest_and_most_exact_pin_wins(project):
    write("requirements.txt", "transformers==4.40.0")
    write("part/pyproject.toml", 'dependencies = ["transformers>=4.30"]')
    write("part/requirements-lock.txt", "transformers==4.33.0")
    assert version(project / "part" / "scripts") == "4.33.0"


def test_the_search_ends_at_the_repository(project):
    write("requirements.txt", "transformers==4.40.0")
    (project / "clone" / ".git").mkdir(parents=True)
    assert version(project / "clone" / "scripts") is None


def test_pins_that_disagree_are_not_guessed_at(project):
    write("requirements.txt", "transformers==4.40.0")
    write("setup.py", "setup(install_requires=['transformers==4.33.0'])")
    with pytest.raises(CompatError, match=r"4.40.0 .* 4.33.0 "):
        version(project)


def test_a_broken_file_is_named(project):
    write("pyproject.toml", 'dependencies = ["transformers==4.33.0"')
    with pytest.raises(CompatError, match=r"pyproject\.toml"):
        version(project)
