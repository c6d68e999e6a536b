"""tox's `downstream` environment installs what these tests need, and names the folder in OLD_RELEASES."""

import os
from pathlib import Path

import pytest
import torch

import kvcompat

if "OLD_RELEASES" not in os.environ:
    collect_ignore_glob = ["test_*"]


@pytest.fixture(scope="session")
def old_releases():
    """A folder for each release, as `pip install --target` leaves it."""
    return Path(os.environ["OLD_RELEASES"])


@pytest.fixture(scope="module", autouse=True)
def _installed():
    with kvcompat.install(), torch.no_grad():
        yield
