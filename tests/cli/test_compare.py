"""Real runs on an old release and on the host, with a fault planted in the second."""

import json
import os
import subprocess
import sys

import pytest

from kvcompat import CompatError
from kvcompat.cli.compare import compare
from kvcompat.cli.environments import installed, settings_for
from kvcompat.cli.inside.settings import Setting, with_settings
from kvcompat.cli.recording import Recording
from kvcompat.cli.verdict import Outcome
from tests.support.command import FIXTURES


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    def record(release, settings, *arguments):
        scratch = tmp_path_factory.mktemp("recordings")
        environment = with_settings(os.environ, {**settings, Setting.RECORD: str(scratch)})
        printed = subprocess.check_output(
            [sys.executable, FIXTURES / "planted.py", *arguments], env=environment, cwd=scratch
        )
        found = {}
        for name, process in json.loads(printed.splitlines()[-1]).items():
            (scratch / name).mkdir()
            for path in scratch.glob(f"{process}-*.jsonl"):
                path.rename(scratch / name / path.name)
            found[name] = process and Recording(scratch / name, release, release)
        return found

    pairs = {}
    for release, *arguments in (["4.33.0"], ["4.44.2", "later"]):
        bridged = {Setting.BRIDGE: "1", Setting.WRITTEN_FOR: json.dumps([release])}
        old = record(release, settings_for(release), *arguments)
        new = record(installed("transformers"), bridged, *arguments)
        pairs |= {name: (old[name], new[name]) for name in old}
    return pairs


@pytest.mark.parametrize(
    ("name", "calls"),
    [
        ("plain", 48),
        ("other_forms", 10),
        ("own_loop", 6),
        ("half_precision", 1),
        ("sampling", 12),
        ("threads", 24),
        ("tie_that_is_not_taken", 2),
        ("direct_forward_of_the_decoder", 1),
        ("helper_that_does_not_run", 1),
        ("hooks_and_all_outputs", 3),
        ("layers", 0),
        ("assistant", 10),
        ("later_assistant", 10),
        ("prompt_lookup", 16),
        ("static_cache", 12),
    ],
)
def test_same(recordings, name, calls):
    verdict = compare(*recordings[name])
    assert (verdict.outcome, verdict.calls, verdict.samples) == (Outcome.SAME, calls, name == "sampling"), verdict


@pytest.mark.parametrize(
    ("name", "call", "cause"),
    [
        ("cached_token", 4, "cache contents"),
        ("faint_cached_token", 4, "cache contents"),
        ("cached_token_in_half_precision", 4, "cache contents"),
        ("given_positions", 4, "positions"),
        ("added_positions", 4, "positions"),
        ("inner_positions", 2, "positions"),
        ("dtype", 1, "dtype"),
        ("autocast", 1, "dtype"),
        ("eviction", 3, "cache length"),
        ("mask", 1, "mask"),
        ("weights", 1, "weights"),
        ("early_position", 1, "computation"),
        ("tail_of_vocabulary", 1, "computation"),
        ("near_tie", 1, "near tie"),
        ("tie_at_the_last_token", 1, "near tie"),
        ("last_token_picked", 2, "decoding"),
        ("other_draws", 2, "sampling"),
        ("other_prompt", 1, "inputs"),
        ("longer", 7, "number of calls"),
        ("shorter", 6, "number of calls"),
        ("extra_thread", 7, "number of calls"),
        ("new_nan", 1, "not a number"),
        ("old_nan", 1, "not a number"),
        ("swallowed_error", 1, "error"),
        ("fault_that_float32_shows", 2, "computation"),
        ("direct_forward", 1, "weights"),
        ("patch_that_does_not_run", 0, "patch"),
        ("hook_reads_other_values", 1, "hook"),
        ("hook_takes_a_row_for_a_tuples_item", 1, "hook"),
        ("hook_on_fewer_layers", 1, "hook"),
        ("hidden_states", 1, "outputs"),
        ("layers_at_other_positions", 3, "layer"),
        ("assistant_with_other_logits", 1, "weights"),
        ("static_cache_with_another_value", 1, "computation"),
        ("prompt_lookup_with_other_tokens", 7, "decoding"),
    ],
)
def test_different(recordings, name, call, cause):
    verdict = compare(*recordings[name])
    assert verdict.outcome is Outcome.DIFFERENT
    assert (verdict.difference.call, verdict.difference.cause) == (call, cause), verdict.as_text()
    assert verdict.difference.old != verdict.difference.new


@pytest.mark.parametrize(("name", "reason"), [("both_nan", "Call 7 gives NaN"), ("only_errors", "Every one raised")])
def test_agreement_that_shows_nothing(recordings, name, reason):
    with pytest.raises(CompatError, match=reason):
        compare(*recordings[name])


def test_direct_calls_of_layers_are_counted(recordings):
    assert compare(*recordings["layers"]).as_text().startswith("same: 6 direct calls of layers")


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("patch_that_does_not_run", "patch_that_does_not_run.harmless in planted.py, 16 times"),
        ("helper_that_does_not_run", "helper_that_does_not_run.choose_a_length in planted.py, 1 time"),
    ],
)
def test_functions_that_ran_in_one_run_are_named(recordings, name, line):
    lines = compare(*recordings[name]).as_text().splitlines()
    assert [it for it in lines if "only in" in it] == [f"  only in the old run: {line}"]


def test_half_precision_offers_float32(recordings):
    hidden, shown = (compare(*recordings[f"fault_that_{name}"]) for name in ("half_precision_hides", "float32_shows"))
    assert (hidden.outcome, shown.outcome) == (Outcome.SAME, Outcome.DIFFERENT)
    assert "Add --float32" in hidden.as_text()
    assert "Add --float32" not in shown.as_text()


def test_tolerance_can_be_named(recordings):
    assert compare(*recordings["faint_cached_token"], tolerance=0.1).outcome is Outcome.SAME
    assert compare(*recordings["plain"], tolerance=0).outcome is Outcome.DIFFERENT


def test_calls_made_on_the_wrong_release_are_refused(recordings):
    _, new = recordings["plain"]
    with pytest.raises(CompatError, match="uses another Python"):
        compare(Recording(new.files[0].parent, "4.33.0", "old"), new)


def test_a_recording_that_was_cut_off_is_refused(recordings, project):
    old, new = recordings["plain"]
    (project / "cut").mkdir()
    (project / "cut" / "1.jsonl").write_bytes(new.files[0].read_bytes()[:-9])
    with pytest.raises(CompatError, match="cut off"):
        compare(old, Recording(project / "cut", new.release, "new"))
