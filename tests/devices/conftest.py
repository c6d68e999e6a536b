import pytest

from tests.devices import mock
from tests.support.bridging import _clean, installed  # noqa: F401


@pytest.fixture(autouse=True)
def _devices():
    with mock.devices():
        yield
