"""What `verify` prints."""

import json
from dataclasses import asdict, dataclass, field
from enum import Enum

_LISTED = 8


class Outcome(Enum):
    """Its value is the exit status."""

    SAME = 0
    DIFFERENT = 1
    NOT_COMPARED = 2

    def __str__(self) -> str:
        return self.name.lower().replace("_", " ")


@dataclass
class Difference:
    what: str
    old: str
    new: str
    cause: str = ""
    explanation: str = ""
    call: int = 0  # counted from 1; 0 if it is about the whole run
    model: str = ""


@dataclass
class LoneFunction:
    """A function of the user's that ran in one run alone."""

    name: str
    old: int  # how many times
    new: int
    is_patch: bool

    def __str__(self) -> str:
        return f"only in the {'old' if self.old else 'new'} run: {self.name}, {counted(self.old or self.new, 'time')}"


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


@dataclass
class Verdict:
    outcome: Outcome
    old: str | None = None
    new: str | None = None
    calls: int = 0  # that agree
    layer_calls: int = 0
    deviation: float = 0  # the largest among them, as a share of the largest logit
    tolerance: float | None = None
    samples: bool = False
    half_precision: bool = False
    functions: list[LoneFunction] = field(default_factory=list)
    difference: Difference | None = None
    reason: str | None = None

    def as_json(self) -> str:
        fields = asdict(self)
        return json.dumps({"verdict": str(fields.pop("outcome")), **fields}, indent=2)

    def as_text(self) -> str:
        if self.outcome is Outcome.NOT_COMPARED:
            return f"{self.outcome}: {self.reason}"
        lines = self._departure(self.difference) if self.difference else self._agreement()
        lines += map(str, self.functions[:_LISTED])
        if len(self.functions) > _LISTED:
            lines.append(f"and {len(self.functions) - _LISTED} more, which --json lists")
        if self.half_precision:
            lines.append(
                "Half precision can hide a fault, or look like one. Add --float32 to run both sides without it."
            )
        return "\n  ".join(lines)

    def _departure(self, found: Difference) -> list[str]:
        subject = f"call {found.call} ({found.model})" if found.call else "the program"
        return [
            f"{self.outcome}: {subject} departs in {found.what}",
            f"{self.old}: {found.old}",
            f"{self.new}: {found.new}",
            f"likely cause: {found.cause}. {found.explanation}",
        ]

    def _agreement(self) -> list[str]:
        logits = f"logits within {self.deviation:.1e} (allowed: {self.tolerance:.1e})"
        models = f"{counted(self.calls, 'model call')}, with equal tokens and cache lengths, and "
        parts = [models + (logits if self.deviation else "equal logits")] if self.calls else []
        if self.layer_calls:
            parts.append(f"{counted(self.layer_calls, 'direct call')} of layers, with outputs that agree")
        lines = [f"{self.outcome}: {'; '.join(parts)}", f"old: {self.old}", f"new: {self.new}"]
        if self.samples:
            lines.append(
                "The program samples. To draw alike outside verify, it must set its seed after loading models."
            )
        return lines
