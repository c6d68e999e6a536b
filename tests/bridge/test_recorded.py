"""Old code gives what it gave on its own release."""

import pytest
import transformers

import kvcompat
from tests.support import scenarios
from tests.support.models import FAMILIES, generate, padded, tiny
from tests.support.recorded import EXPECTED, check
from tests.support.scenarios import CASES, METHODS, VARIANTS


@pytest.mark.skipif(transformers.__version__ != scenarios.OWN_RELEASE, reason="the recording is of another release")
@pytest.mark.parametrize("case", CASES)
def test_recording_holds_without_kvcompat(case):
    check(CASES[case][0].build(), case)


@pytest.mark.parametrize("case", CASES)
def test_patched(case, installed):
    check(kvcompat.patch(CASES[case][0].build()), case)


@pytest.mark.parametrize("written_for", [None, "4.33"])
@pytest.mark.parametrize("method", METHODS)
def test_install_alone(method, written_for):
    kvcompat.install(written_for)
    check(METHODS[method].build(), f"{method}-left_padded")


@pytest.mark.parametrize("scenario", ["left_padded", "beams", "caller_evicts", "attentions"])
@pytest.mark.parametrize("family", [name for name in ("mistral", "qwen2", "phi3") if name in FAMILIES])
def test_later_families_given_llamas_weights(family, scenario, installed):
    check(kvcompat.patch(METHODS["shift"].build(family)), f"shift-{scenario}")


@pytest.mark.parametrize("family", [name for name in ("mistral", "qwen2", "phi3") if name in FAMILIES])
def test_later_families_stock_attention_in_the_old_dialect(family, installed):
    check(kvcompat.patch(VARIANTS["after_stock"].build(family)), "after_stock-left_padded")


@pytest.mark.parametrize("method", ["heavy_hitter", "top_keys_opt", "top_keys_gpt2", "after_stock"])
def test_recording_can_be_told_from_the_stock_model(method):
    stock = tiny({**METHODS, **VARIANTS}[method].family)
    assert generate(stock, padded()).tolist() != EXPECTED[f"{method}-left_padded"]["tokens"]
