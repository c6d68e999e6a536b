from tests.bridge.conftest import _clean  # noqa: F401
