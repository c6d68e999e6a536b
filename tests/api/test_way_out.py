"""A refusal of old code ends with the command that runs it on its own release."""

import pickle

import pytest

import kvcompat
from kvcompat import CompatError
from tests.support.models import RELEASE, tiny, tokens


def refusal(call):
    with pytest.raises(CompatError) as caught:
        call()
    return caught.value


def test_the_release_is_that_of_the_code():
    error = refusal(lambda: kvcompat.patch(tiny("gpt2", add_cross_attention=True), written_for="4.33"))
    release = "4.33" if RELEASE > (4, 33) else "VERSION"
    assert f": kvcompat run --on {release} " in str(error).splitlines()[1]
    assert str(pickle.loads(pickle.dumps(error))) == str(error)


def test_code_with_no_date_has_to_name_its_release():
    error = refusal(lambda: kvcompat.patch(tiny("gpt2", add_cross_attention=True)))
    assert "If the program works on an older transformers: kvcompat run --on VERSION " in str(error)


def test_what_no_old_release_has_gets_no_such_advice():
    model = kvcompat.patch(tiny(), written_for="4.33")
    assert "--on" not in str(refusal(lambda: kvcompat.H2OCache(-1, 4)))
    assert "--on" not in str(
        refusal(lambda: model(tokens(5), past_key_values=kvcompat.H2OCache(4, 4), use_cache=False))
    )
