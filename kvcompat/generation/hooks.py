"""What `install` changes in `generate`."""

from transformers import GenerationMixin

from kvcompat.bridge import generate
from kvcompat.legacy.journal import journal


def apply() -> None:
    journal.wrap(GenerationMixin, "generate", generate.wrap)
