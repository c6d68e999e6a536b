"""The pytest fixtures of every folder that installs kvcompat in its own process."""

import pytest
import torch

import kvcompat
from tests.support.models import old_code, tiny

torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _clean():
    with torch.no_grad():
        yield
    kvcompat.uninstall()


@pytest.fixture
def installed():
    kvcompat.install()


@pytest.fixture
def heavy(installed):
    """A Llama whose attention evicts down to seven tokens."""
    return kvcompat.patch(old_code("heavy_hitter").convert(tiny()))


@pytest.fixture
def shifted(installed):
    """A Llama with old attention that keeps every token, and so agrees with the stock model."""
    return kvcompat.patch(old_code("position_shift").convert(tiny()))


@pytest.fixture
def hub(installed):
    return old_code("hub_lm")
