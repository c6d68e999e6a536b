from tests.bridge.conftest import _clean, heavy, installed, shifted  # noqa: F401
