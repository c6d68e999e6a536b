"""The three things that a rule can do to a file: nothing, rewrite it, or leave it to a person."""

from pathlib import Path
from textwrap import dedent

from kvcompat_migrate.analysis.project import Project
from kvcompat_migrate.engine import migrate
from kvcompat_migrate.plan import Options
from kvcompat_migrate.rules import RULES

ROOT = Path(__file__).parents[2]
FIXTURES = sorted((ROOT / "tests/migrate/run/fixtures").glob("*.py"))
TODO = "# TODO(kvcompat):"

OLD_CALLER = "import transformers\n\n\ndef length(past_key_values):\n    return past_key_values[0][0].shape[2]\n"
NEW_CALLER = OLD_CALLER.replace("\n\n\ndef", "\nfrom kvcompat.helpers import takes_pairs\n\n\n@takes_pairs\ndef")


def run(code, target=(5, 27), skip=(), written_for=None):
    """Migrate, and check that a second run changes nothing and reports as much."""
    options, path = Options(target, RULES, frozenset(skip), written_for), Path("/nowhere/example.py")
    code = code if "\r" in code else dedent(code)  # from Python 3.14, that would change the ends of blank lines
    first = migrate(code.lstrip("\n"), path, Project(), options)
    second = migrate(first.code, path, Project(), options)
    assert second.code == first.code
    assert bool(second.findings) == bool(first.findings)
    return first


def assert_left_alone(code, **options):
    outcome = run(code, **options)
    assert (outcome.code, outcome.findings) == (dedent(code).lstrip("\n"), [])


def assert_rewritten(code, *expected, **options):
    outcome = run(code, **options)
    assert outcome.findings == []
    for text in expected:
        assert text in outcome.code
        assert text not in code
    return outcome.code


def assert_reported(code, reason, **options):
    """The place gets a comment, and a line that raises with the same text."""
    outcome = run(code, **options)
    (finding,) = outcome.findings
    assert reason in finding.reason
    comment, *rest = outcome.code.splitlines()[finding.new_line - 1 :]
    assert comment.strip().startswith(TODO)
    assert comment.strip().removeprefix("# ") in "".join(rest[:2])
    return outcome
