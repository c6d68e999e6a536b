"""Old code of each kind gives the right result on every decoder family of the host, or a refusal with a reason."""

import pytest

from kvcompat.bridge.families import decoders
from tests.support import census

#: A cache or a mask that only the host understands cannot be handed over as pairs, or be built by old code.
NEED_A_PLAIN_MODEL = census.tuple_attention, census.own_mask
#: Its layers keep a window that cannot be widened, and old code reads whole layers.
SLIDES_FOR_GOOD = {"deepseek_v4"}


@pytest.fixture(scope="module", params=census.NAMES)
def stock(request):
    if (model := census.build(request.param)) is None:
        pytest.skip("the census's sizes do not make a tiny model of this family")
    return model


@pytest.mark.parametrize("check", census.CHECKS)
def test_family(stock, check, record_property):
    family, decoder = decoders(stock)[0]
    outcome = census.outcome(check, stock)
    record_property("census", f"{stock.config.model_type}/{check.__name__}/{outcome}")
    may_refuse = check in NEED_A_PLAIN_MODEL or family.name in SLIDES_FOR_GOOD
    assert outcome != "refused" or (may_refuse and not family.is_plain(decoder.config))


@pytest.mark.parametrize(
    "name", ["llama", "qwen3", "gemma3_text", "mixtral", "gpt_oss", "deepseek_v3", "jamba", "bloom"]
)
def test_the_census_reaches_each_kind_of_family(name):
    assert census.build(name) is not None
