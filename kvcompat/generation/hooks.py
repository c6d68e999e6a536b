"""What `install` changes in `generate`."""

from transformers import GenerationMixin, PreTrainedModel

from kvcompat.generation import entry, recording
from kvcompat.generation.old import encoder, inheritance, loops, names, processors, steps
from kvcompat.host import repairs
from kvcompat.journal import journal


def apply() -> None:
    journal.wrap(GenerationMixin, "generate", entry.wrap)
    journal.wrap(PreTrainedModel, "_call_impl", recording.wrap)
    for part in (repairs, encoder, inheritance, names, steps, processors, loops):
        part.restore()
