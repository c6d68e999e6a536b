import pytest

from tests.bridge.conftest import _clean, installed  # noqa: F401
from tests.models.tools import old_file


@pytest.fixture
def hub(installed):  # noqa: F811
    return old_file("hub_lm")
