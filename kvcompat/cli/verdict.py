"""What `verify` prints."""

import json
from dataclasses import asdict, dataclass
from enum import Enum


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
    call: int = 0  # counted from 1
    model: str = ""


@dataclass
class Verdict:
    outcome: Outcome
    old: str | None = None
    new: str | None = None
    calls: int = 0  # that agree
    deviation: float = 0  # the largest among them, as a share of the largest logit
    tolerance: float | None = None
    samples: bool = False
    difference: Difference | None = None
    reason: str | None = None

    def as_json(self) -> str:
        fields = asdict(self)
        return json.dumps({"verdict": str(fields.pop("outcome")), **fields}, indent=2)

    def as_text(self) -> str:
        if self.outcome is Outcome.NOT_COMPARED:
            return f"{self.outcome}: {self.reason}"
        if found := self.difference:
            lines = [
                f"{self.outcome}: call {found.call} ({found.model}) departs in {found.what}",
                f"{self.old}: {found.old}",
                f"{self.new}: {found.new}",
                f"likely cause: {found.cause}. {found.explanation}",
            ]
            return "\n  ".join(lines)
        logits = f"logits within {self.deviation:.1e} (allowed: {self.tolerance:.1e})"
        lines = [
            f"{self.outcome}: {self.calls} model call{'' if self.calls == 1 else 's'}, with equal tokens and cache "
            f"lengths, and {logits if self.deviation else 'equal logits'}",
            f"old: {self.old}",
            f"new: {self.new}",
        ]
        if self.samples:
            lines.append(
                "The program samples. To draw alike outside verify, it must set its seed after loading models."
            )
        return "\n  ".join(lines)
