"""`stop_strings`, on the releases that lack it."""

from typing import Any

import torch
from transformers import LogitsProcessorList, StoppingCriteriaList

from kvcompat.errors import CompatError
from kvcompat.generation.request import Request
from kvcompat.host import capabilities


class _Stops:
    def __init__(self, strings: list[str], tokenizer: Any, request: Request) -> None:
        self.strings, self.tokenizer, self.ends, self.pad = strings, tokenizer, request.ends, request.pad
        self.reach = 4 * max(map(len, strings)) + 1  # a character can take four tokens
        self.stopped: set[int] = set()

    def _is_completed(self, row: list[int]) -> bool:
        before, text = (self.tokenizer.decode(tokens) for tokens in (row[:-1], row))
        start = len(before.rstrip("\N{REPLACEMENT CHARACTER}"))
        return row[-1] in self.ends or any(stop in text[max(start - len(stop) + 1, 0) :] for stop in self.strings)

    def are_all_stopped(self, input_ids: torch.Tensor, scores: Any) -> bool:
        rows = enumerate(input_ids[:, -self.reach :].tolist())
        self.stopped.update(index for index, row in rows if index not in self.stopped and self._is_completed(row))
        return len(self.stopped) == len(input_ids)

    def pad_stopped(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        """These releases stop all rows or none."""
        if self.stopped and self.ends:
            scores = scores.clone()
            scores[list(self.stopped)] = -torch.inf
            scores[list(self.stopped), self.pad] = 0
        return scores


def supply(request: Request) -> None:
    if capabilities.knows_stop_strings:
        return
    arguments = request.arguments
    strings, tokenizer = request.take("stop_strings"), arguments.pop("tokenizer", None)
    if not strings:
        return
    if tokenizer is None or request.beams > 1:
        raise CompatError("On this release of transformers, stop_strings needs tokenizer=..., and one beam.")
    stops = _Stops([strings] if isinstance(strings, str) else list(strings), tokenizer, request)
    criteria, processors = (arguments.get(name) or () for name in ("stopping_criteria", "logits_processor"))
    arguments["stopping_criteria"] = StoppingCriteriaList([*criteria, stops.are_all_stopped])
    arguments["logits_processor"] = LogitsProcessorList([*processors, stops.pad_stopped])
