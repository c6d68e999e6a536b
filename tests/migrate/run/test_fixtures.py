"""Migrated code gives, on every supported release, the tokens and cache lengths of the original on its own."""

import json
from functools import cache

import pytest

from kvcompat_migrate import releases
from kvcompat_migrate.analysis.project import Project
from kvcompat_migrate.engine import migrate
from kvcompat_migrate.plan import Options
from kvcompat_migrate.rules import RULES
from tests.migrate.run.lab import FIXTURES, INSTALLED, execute, recording, release_of

# Code migrated for the newest release must not lose its cache on an earlier one.
SETUPS = dict.fromkeys([(INSTALLED, "eager"), (INSTALLED, "sdpa"), (releases.NEWEST, "sdpa")])

if INSTALLED >= releases.OLDEST_TARGET:
    CASES = [(name, target, backend) for name in FIXTURES for target, backend in SETUPS]
else:
    CASES = [(name, None, "eager") for name in FIXTURES if release_of(name) == INSTALLED]


@cache
def migrated(name, target):
    outcome = migrate(FIXTURES[name].read_text(), FIXTURES[name], Project(), Options(target, RULES))
    assert outcome.findings == []
    return outcome.code


@pytest.mark.parametrize(("name", "target", "backend"), CASES, ids=str)
def test_gives_what_the_original_gave(name, target, backend):
    recorded = json.loads(recording(name).read_text())
    assert recorded["tokens"] != recorded.get("stock"), "the fixture's method leaves no mark on the tokens"
    code = migrated(name, target) if target else FIXTURES[name].read_text()
    assert execute(code, backend) == recorded
