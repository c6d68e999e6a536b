import pytest
import torch

import kvcompat
from tests.models.tools import old_file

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
def hub(installed):
    return old_file("hub_lm")
