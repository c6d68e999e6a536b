"""The examples of the README and the guides, as they are written, from a wheel and outside the checkout."""

import functools
import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from tests.support.command import FIXTURES, ROOT, call

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
UNCACHED = "model.generate(**{}, max_new_tokens=20, do_sample=False, use_cache=False)"
#: For each page with an example in Python: a line to run after it, and what the two must print.
PYTHON = {
    "README.md": ("", r"HeavyHitterAttention.forward, tuple convention as of 4\.33"),
    "docs/guides/hub-model.md": (f"print(tokens.equal({UNCACHED.format('prompt')}))", r"(?s)HubLM on .*\nTrue\n$"),
    "docs/guides/chat.md": (f"print(result.sequences.equal({UNCACHED.format('history')}))", r"^w.*\nw.*\nTrue\n$"),
    "docs/guides/bounded-cache.md": ("", r"(?s)SinkCache has seen 102 tokens, and holds 64.*H2OCache .* holds 64\n"),
}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text("utf-8"), re.MULTILINE | re.DOTALL)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A folder with the examples, the installed package, and what each example in Python has printed."""
    folder = tmp_path_factory.mktemp("home")
    install = call(
        [sys.executable, "-m", "pip", "install", "--no-deps", "--target", folder / "site", ROOT], PYTHONPATH=""
    )
    assert install.returncode == 0, install.stderr
    shutil.copytree(ROOT / "examples", folder / "examples")
    scripts = [folder / f"{Path(page).stem}.py" for page in PYTHON]
    for script, (page, (check, _)) in zip(scripts, PYTHON.items(), strict=True):
        script.write_text("".join(blocks(page, "python")) + check)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setenv("HF_MODULES_CACHE", str(folder / "modules"))
        ran = call(
            [sys.executable, FIXTURES / "manual.py", *scripts], PYTHONPATH=f"{folder / 'site'}{os.pathsep}{ROOT}"
        )
        (folder / "errors.txt").write_text(ran.stderr)
        yield folder


@pytest.fixture(scope="module")
def follow(home, old_packages):
    """Runs the commands of a page. One that several pages show is run once."""

    @functools.cache
    def run(*words):
        path = f"{home / 'site' / 'bin'}{os.pathsep}{os.environ['PATH']}"
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(home)
            return call(words, PATH=path, PYTHONPATH=str(home / "site"))

    def follow(page):
        lines = [line for block in blocks(page, "sh") for line in block.splitlines() if not line.startswith("scripts/")]
        return [run(*shlex.split(line, comments=True)) for line in lines]

    return follow


@pytest.mark.parametrize("page", PYTHON)
def test_examples_in_python(home, page):
    printed = (home / f"{Path(page).stem}.py.txt").read_text()
    assert re.search(PYTHON[page][1], printed), printed + (home / "errors.txt").read_text()


def test_version(home):
    assert call([home / "site/bin/kvcompat", "--version"], PYTHONPATH=str(home / "site")).stdout.startswith(
        "kvcompat 0."
    )


def test_quick_start(follow):
    run, verify, diff = follow("README.md")
    assert (run.returncode, len(run.stdout.split())) == (0, 40), run.stderr
    assert verify.stdout.startswith("same: 40 model calls"), verify.stdout
    assert verify.stderr.count(run.stdout) == 2
    assert "examples/heavy_hitter.py: would be rewritten" in diff.stderr


def test_running_a_papers_code(follow):
    run, verify, on_old_release = follow("docs/guides/paper.md")
    assert (verify.returncode, on_old_release.returncode, on_old_release.stdout) == (0, 0, run.stdout)


def test_migrating(follow):
    results = follow("docs/guides/migrate.md")
    assert [result.returncode for result in results] == [1, 0, 0, 0], results
    assert results[-1].stdout.startswith("same: 40 model calls")


def test_every_guide_is_run():
    guides = {path.relative_to(ROOT).as_posix() for path in ROOT.glob("docs/guides/*.md")}
    assert guides - {*PYTHON} == {"docs/guides/paper.md", "docs/guides/migrate.md"}


def test_links_lead_somewhere():
    def anchors(page):
        titles = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
        return {"", *(re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles)}

    broken = []
    for page in (*PAGES, ROOT / "CHANGELOG.md"):
        for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []
