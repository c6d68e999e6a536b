"""A model that is spread over two devices gives what it gave on its own release, and at no higher cost."""

import json

import pytest
import torch

import kvcompat
from tests.devices import mock, uses
from tests.support import conventions, models, scenarios
from tests.support.recorded import check, compare

COSTS = json.loads(uses.RECORDING.read_text())
USES = {use.__name__: use for use in uses.USES}
_SCENARIOS = "left_padded", "beams", "loop", "caller_evicts", "attentions", "head_mask", "generate_from_embeddings"


@pytest.fixture(autouse=True)
def _inputs_on_the_first_device(monkeypatch):
    for module in (scenarios, conventions):
        monkeypatch.setattr(module, "tokens", lambda *args: models.tokens(*args).to(mock.FIRST))
        monkeypatch.setattr(module, "padded", lambda *args: models.padded(*args).to(mock.FIRST))


def test_the_mock_refuses_and_counts():
    first, second = torch.ones(2, device=mock.FIRST), torch.ones(2, device=mock.SECOND)
    for other in (second, torch.ones(2)):
        with pytest.raises(RuntimeError, match="same device"):
            first + other
    mock.events.clear()
    assert (first + second.to(mock.FIRST) + torch.ones(2).to(mock.FIRST)).sum().item() == 6
    assert uses.totals(mock.events) == {"wait": 1, "upload": 1}


@pytest.mark.parametrize("case", [case for case in scenarios.CASES if case.endswith(_SCENARIOS)])
def test_tuple_methods(case):
    kvcompat.install("4.33")
    check(uses.spread(scenarios.CASES[case][0].build()), case)


@pytest.mark.parametrize("scenario", [conventions.left_padded, conventions.evicting_loop])
@pytest.mark.parametrize("name", conventions.METHODS)
def test_later_methods(name, scenario):
    method = conventions.METHODS[name]
    kvcompat.install(method.release)
    recorded = json.loads(method.recording.read_text())[f"{name}/llama/{scenario.__name__}"]
    compare(conventions.observe(uses.spread(method.build("llama")), scenario), recorded)


@pytest.mark.parametrize("case", COSTS)
def test_a_token_waits_and_uploads_no_more_than_it_did(case):
    name, use = case.split("-")
    release, build = uses.METHODS[name]
    kvcompat.install(release)
    events = uses.cost_of_a_token(build, USES[use])
    assert all(count <= COSTS[case][kind] for kind, count in uses.totals(events).items()), events
