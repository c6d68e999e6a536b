"""Python imports this as it starts, because `kvcompat run` and `verify` put its folder on PYTHONPATH."""

import importlib.util
import os
import sys


def _start() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != here]
    # Loaded by its place, and without its parents: this Python may have another kvcompat, or none.
    place = os.path.join(os.path.dirname(here), "inside", "__init__.py")
    spec = importlib.util.spec_from_file_location("kvcompat.cli.inside", place)
    assert spec is not None
    assert spec.loader is not None
    if spec.name not in sys.modules:
        inside = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(inside)
        inside.start()


def _run_the_hidden_one() -> None:
    this = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__):
        importlib.import_module(__name__)
    else:
        sys.modules[__name__] = this


_start()
_run_the_hidden_one()
