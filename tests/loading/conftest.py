from tests.support.bridging import _clean, heavy, hub, installed, shifted  # noqa: F401
