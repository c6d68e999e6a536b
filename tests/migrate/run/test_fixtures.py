"""Migrated code gives, on every supported release, the tokens and cache lengths of the original on its own."""

import json
import sys
from functools import cache
from pathlib import Path

import pytest

import kvcompat
from kvcompat import history
from kvcompat_migrate import vendor
from kvcompat_migrate.analysis.project import Project
from kvcompat_migrate.engine import migrate
from kvcompat_migrate.plan import Options
from kvcompat_migrate.rules import RULES
from tests.migrate.run.lab import FIXTURES, INSTALLED, execute, recording, release_of

SETUPS = [(INSTALLED, "eager"), (INSTALLED, "sdpa")]

if INSTALLED >= history.OLDEST_TARGET:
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


@pytest.mark.skipif(INSTALLED < history.OLDEST_TARGET, reason="migrated code needs a later release")
def test_a_migrated_sink_cache_needs_no_patch():
    """With one layer, a token's logits depend only on the tokens that are kept, so no cache is the oracle."""
    code = """
import torch
from transformers import SinkCache

def run(lab):
    model = lab.model("llama", num_hidden_layers=1)
    model._forward_hooks.clear()
    cache, ids = SinkCache(14, 2), lab.prompt
    tokens = model.generate(ids, past_key_values=cache, max_new_tokens=10, min_new_tokens=10)[0].tolist()
    while ids.shape[1] < len(tokens):
        kept = torch.cat([ids[:, :2], ids[:, 2:][:, -12:]], 1)
        ids = torch.cat([ids, model(kept).logits[:, -1:, 1:].argmax(-1) + 1], 1)
    return {"tokens": tokens[12:], "oracle": ids[0, 12:].tolist(), "stock": lab.generate(model)[0]}
"""
    result = execute(migrate(code, Path("/nowhere/sinks.py"), Project(), Options(INSTALLED, RULES)).code)
    assert result["tokens"] == result["oracle"] != result["stock"]


@pytest.mark.skipif(INSTALLED < history.OLDEST_TARGET, reason="migrated code needs a later release")
@pytest.mark.parametrize("name", ["own_decoder", "evicting_module", "whole_model"])
def test_vendored_helpers_give_the_same(name, tmp_path, monkeypatch):
    code = migrate(FIXTURES[name].read_text(), FIXTURES[name], Project(), Options(INSTALLED, RULES, vendors=True)).code
    (tmp_path / f"{vendor.NAME}.py").write_text(vendor.bundle(vendor.names_used([code])))
    monkeypatch.syspath_prepend(tmp_path)
    sys.modules.pop(vendor.NAME, None)
    assert "kvcompat." not in code
    assert execute(code) == json.loads(recording(name).read_text())


@pytest.mark.skipif(INSTALLED < history.OLDEST_TARGET, reason="migrated code needs a later release")
@pytest.mark.parametrize("name", ["shifted_positions", "opt_patch", "own_decoder", "cache_members"])
def test_migrated_code_gives_the_same_beside_the_bridge(name):
    with kvcompat.install():
        assert execute(migrated(name, INSTALLED)) == json.loads(recording(name).read_text())
