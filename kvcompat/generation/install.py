"""What `install` changes in `generate`."""

from transformers import GenerationMixin, PreTrainedModel

from kvcompat.generation import entry, repairs, settings
from kvcompat.generation.old import config, encoder, loops, names, processors, setup, steps
from kvcompat.generation.resume import recording
from kvcompat.generation.search import install as searches
from kvcompat.patching import journal


def install() -> None:
    journal.wrap(GenerationMixin, "generate", entry.wrap)
    journal.wrap(PreTrainedModel, "_call_impl", recording.wrap)
    for part in (repairs, settings, config, setup, encoder, names, steps, processors, searches, loops):
        part.install()
