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
NEW_CALLER = OLD_CALLER.replace("[0][0].shape[2]", ".get_seq_length()")


def run(code, target=(5, 27), skip=()):
    """Migrate, and check that a second run changes nothing and reports as much."""
    options, path = Options(target, RULES, frozenset(skip)), Path("/nowhere/example.py")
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
    """The only change is one comment."""
    outcome = run(code, **options)
    lines = outcome.code.splitlines()
    assert [line for line in lines if TODO not in line] == dedent(code).lstrip("\n").splitlines()
    assert sum(TODO in line for line in lines) == 1
    assert any(reason in finding.reason for finding in outcome.findings)
    return outcome


def attention(body, parameters="past_key_value=None, use_cache=False", header="from transformers import LlamaModel"):
    lines = "".join(f"    {line}\n" for line in dedent(body).strip().splitlines())
    return f"{header}\n\ndef forward(self, hidden_states, {parameters}):\n{lines}"


APPEND = """
k, v = self.k_proj(hidden_states), self.v_proj(hidden_states)
if past_key_value is not None:
    k = torch.cat([past_key_value[0], k], dim=2)
    v = torch.cat([past_key_value[1], v], dim=2)
past_key_value = (k, v) if use_cache else None
return attend(k, v), None, past_key_value
"""
