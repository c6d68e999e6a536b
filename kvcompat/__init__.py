from kvcompat.errors import CompatError, CompatWarning

__all__ = ["CompatError", "CompatWarning"]
