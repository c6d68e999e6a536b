"""Reading what `inside/recorder.py` wrote, and lining up two runs' calls."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice, zip_longest
from pathlib import Path
from typing import NamedTuple, TypedDict

from kvcompat.errors import CompatError
from kvcompat.history.releases import parse

#: At one position: the leading ids, their logits, the log-sum-exp of all logits, and the lowest.
Scores = tuple[list[int], list[float], float, float]


class Sketch(TypedDict):
    shape: list[int]
    groups: list[list[float]]  # of rows: the norm, and two projections
    nans: int


#: By path, such as "output.hidden_states[2]".
Sketches = dict[str, Sketch | None]


class HookRun(TypedDict):
    name: str
    given: Sketches
    computed: Sketch | None  # the last tensor that it made
    replaces: bool


@dataclass
class RecordedCall:
    """One call of a model or of a layer or, if it has `generated`, the end of a `generate`."""

    release: str
    rank: str | None  # under torchrun
    time: float
    generator: int = 0  # a checksum of torch's random state
    generated: list[list[int]] | None = None
    model: str = "generate"
    dtype: str | None = None
    weights: float = 0  # a checksum
    window: int | None = None
    tokens: list[list[int]] | None = None
    positions: list[list[int]] | None = None  # -1 on padding
    padding: list[int] = field(default_factory=list)  # how many tokens of each row are masked, if any is
    given: list[int] = field(default_factory=list)  # each layer's cache length, before the call...
    stored: list[int] = field(default_factory=list)  # ...and after it
    contents: list[list[float]] = field(default_factory=list)  # each given layer's sums of keys and of values
    newest: list[float] = field(default_factory=list)  # the sums of the first layer's last key and last value
    computed_in: list[str] = field(default_factory=list)
    loss: float | None = None
    scores: list[list[Scores | None]] = field(default_factory=list)  # by row and position; None on padding
    values: Sketches = field(default_factory=dict)  # its other outputs
    hooks: list[HookRun] = field(default_factory=list)
    is_layer: bool = False
    is_drafted: bool = False  # a step of plain decoding that stands for calls with drafts, and so has no cache
    error: str | None = None  # what the model raised
    fault: str | None = None  # what the recorder raised

    @property
    def continues(self) -> bool:
        """Whether it follows from the call before it."""
        return bool(self.given) or self.generated is not None


class Recording:
    def __init__(self, folder: Path, release: str, title: str, is_migrated: bool = False) -> None:
        self.release, self.title, self.is_migrated = release, title, is_migrated
        self.function_files = sorted(folder.glob("*-functions.jsonl"))
        self.files = sorted({*folder.iterdir()} - {*self.function_files})

    def read(self, path: Path, offset: int = 0) -> Iterator[tuple[int, RecordedCall]]:
        """Each call from this place in a file, with its own place."""
        with path.open("rb") as file:
            file.seek(offset)
            for line in file:
                if not line.endswith(b"\n"):
                    raise CompatError(f"A process was cut off during the run on {self.title}.")
                yield offset, self._check(RecordedCall(**json.loads(line)))
                offset += len(line)

    def _check(self, call: RecordedCall) -> RecordedCall:
        if call.fault:
            raise CompatError(f"A call could not be recorded on {self.title}:\n{call.fault.strip()}")
        if call.release != self.release and parse(call.release) != parse(self.release):
            raise CompatError(
                f"The run on {self.title}, called a model with transformers {call.release}. The program, or a child "
                "of it, uses another Python or its own copy of transformers."
            )
        return call


class Sequence(NamedTuple):
    """A call with an empty cache, and those that follow from it."""

    time: float
    opening: str  # identifies its first call...
    course: str  # ...and the tokens and cache lengths of all of them
    level: float  # orders those with the same course
    path: Path
    offset: int
    length: int


def side_by_side(old: Recording, new: Recording) -> Iterator[tuple[RecordedCall | None, RecordedCall | None]]:
    """Every call of both runs, once, beside its counterpart if it has one."""

    def calls(recording: Recording, sequence: Sequence | None) -> Iterator[RecordedCall]:
        if sequence:
            yield from (call for _, call in islice(recording.read(sequence.path, sequence.offset), sequence.length))

    if len(old.files) == len(new.files) == 1:
        yield from _in_step(*((call for _, call in side.read(side.files[0])) for side in (old, new)))
        return
    # Which thread or worker takes which job, and when, is chance. So sequences are matched by what they hold.
    olds, news = _sequences(old), _sequences(new)
    pairs = _match(olds, news, lambda one: one.course, lambda one: one.level)
    pairs += _match(olds, news, lambda one: one.opening, lambda one: one.time)
    pairs.sort(key=lambda pair: pair[0].time)
    for first, second in (*pairs, *zip_longest(sorted(olds), sorted(news))):
        yield from _in_step(calls(old, first), calls(new, second))


def _in_step(
    olds: Iterator[RecordedCall], news: Iterator[RecordedCall]
) -> Iterator[tuple[RecordedCall | None, RecordedCall | None]]:
    """One run alone may go through `generate`, as when the bridge stands in for an old decoding loop."""
    old, new = next(olds, None), next(news, None)
    while old or new:
        old_ends, new_ends = (call is not None and call.generated is not None for call in (old, new))
        if old_ends == new_ends:
            yield old, new
        old = next(olds, None) if old_ends or not new_ends else old
        new = next(news, None) if new_ends or not old_ends else new


def _match(
    olds: set[Sequence], news: set[Sequence], key: Callable[[Sequence], str], order: Callable[[Sequence], float]
) -> list[tuple[Sequence, Sequence]]:
    """Take the sequences with equal keys out of both sets."""
    groups: dict[str, tuple[list[Sequence], list[Sequence]]] = defaultdict(lambda: ([], []))
    for side, sequences in enumerate((olds, news)):
        for sequence in sorted(sequences, key=order):
            groups[key(sequence)][side].append(sequence)
    pairs = [pair for group in groups.values() for pair in zip(*group, strict=False)]
    olds.difference_update(first for first, _ in pairs)
    news.difference_update(second for _, second in pairs)
    return pairs


def _sequences(recording: Recording) -> set[Sequence]:
    found: list[Sequence] = []
    for path in recording.files:
        for offset, call in recording.read(path):
            if offset == 0 or not call.continues:
                opening = _digest(call.rank, call.tokens, call.is_layer and call.model)
                found.append(Sequence(call.time, opening, opening, 0, path, offset, 0))
            last = found[-1]
            found[-1] = last._replace(
                course=_digest(last.course, call.tokens, call.stored, call.generated),
                level=last.level + _level(call),
                length=last.length + 1,
            )
    return set(found)


def _level(call: RecordedCall) -> float:
    if call.is_layer:
        return sum(group[1] for sketch in list(call.values.values())[:1] if sketch for group in sketch["groups"])
    return sum(scores[1][0] for row in call.scores for scores in row[-1:] if scores)


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
