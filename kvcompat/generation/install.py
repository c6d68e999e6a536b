"""What `install` changes in `generate`."""

from transformers import GenerationMixin, PreTrainedModel

from kvcompat.generation import entry, repairs
from kvcompat.generation.old import encoder, loops, names, processors, steps
from kvcompat.generation.resume import recording
from kvcompat.patching import journal


def install() -> None:
    journal.wrap(GenerationMixin, "generate", entry.wrap)
    journal.wrap(PreTrainedModel, "_call_impl", recording.wrap)
    for part in (repairs, encoder, names, steps, processors, loops):
        part.install()
