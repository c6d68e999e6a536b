"""The examples in docs/rules.md are what the rules really do."""

import ast
import re

import pytest

from kvcompat_migrate.rules import RULES
from tests.support.rewriting import ROOT, run

EXAMPLES = dict(re.findall(r"^## (\S+)\n.*?```diff\n(.*?)```", (ROOT / "docs/rules.md").read_text(), re.S | re.M))


def side(diff, without):
    return "".join(f"{line[1:]}\n" for line in diff.splitlines() if not line.startswith(without))


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.name)
def test_each_rule_does_what_its_example_shows(rule):
    outcome = run(side(EXAMPLES[rule.name], "+"))
    assert outcome.code == side(EXAMPLES[rule.name], "-")
    assert rule.name in [*outcome.rules, *(finding.rule for finding in outcome.findings)]


def test_no_example_is_of_a_rule_that_is_gone():
    assert set(EXAMPLES) == {rule.name for rule in RULES}


def test_every_helper_is_documented():
    exported = ast.literal_eval(ast.parse((ROOT / "kvcompat/helpers/__init__.py").read_text()).body[-1].value)
    assert set(exported) == set(re.findall(r"^\| `@?(\w+)[(`]", (ROOT / "docs/helpers.md").read_text(), re.M))
