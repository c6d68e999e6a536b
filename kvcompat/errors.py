"""The bases of everything that kvcompat raises."""


class CompatError(RuntimeError):
    """kvcompat cannot give the result that the code gave on its own release. The message names the way out."""


class CompatWarning(UserWarning):
    """The run goes on as it did on its own release, but something deserves a look."""
