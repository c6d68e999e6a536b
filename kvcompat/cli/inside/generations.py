"""One call of `generate`.

Each release drafts other tokens, so with an assistant or prompt lookup the model's calls cannot be lined up. They are
held back, and written as the steps that plain decoding would have taken.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from .calls import CACHE_NAMES
from .seeds import generator_state
from .sketches import sketches

_DRAFTING = ("assistant_model", "prompt_lookup_num_tokens", "assistant_early_exit")
_OF_THE_MODEL = ("model", "dtype", "weights", "generator", "computed_in")


class Generation:
    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.model: Any = args[0] if args else kwargs.get("self")
        self._prompt: Any = args[1] if len(args) > 1 else kwargs.get("inputs", kwargs.get("input_ids"))
        mask = kwargs.get("attention_mask")
        self._mask = mask != 0 if isinstance(mask, torch.Tensor) and mask.dim() == 2 else None
        configs = (*args[2:3], kwargs.get("generation_config"), getattr(self.model, "generation_config", None))
        settings = (kwargs, *(getattr(config, "__dict__", {}) for config in configs))
        self.drafts = any(it.get(name) is not None for it in settings for name in _DRAFTING)
        self._held: list[dict[str, Any]] = []
        self._hooks: list[dict[str, Any]] = []

    def mask_of(self, tokens: torch.Tensor | None) -> torch.Tensor | None:
        """The prompt's mask, if these tokens are the prompt."""
        if tokens is None or self._mask is None or tokens.shape[1] != self._mask.shape[1]:
            return None
        return (
            None if len(tokens) % len(self._mask) else self._mask.repeat_interleave(len(tokens) // len(self._mask), 0)
        )

    def hold(self, call: dict[str, Any], is_of_the_model: bool) -> None:
        self._hooks += call["hooks"]
        if is_of_the_model:
            self._held.append(call)

    def lines(self, outputs: Any) -> list[dict[str, Any]]:
        """What is left to write. `outputs` is None if `generate` raised."""
        sequences = getattr(outputs, "sequences", outputs)
        if not isinstance(sequences, torch.Tensor):
            return self._held
        ending: dict[str, Any] = {"generated": sequences.tolist(), "generator": generator_state(), "hooks": self._hooks}
        steps = self._steps(ending["generated"]) if self._held else ()
        return [*steps, {**ending, "values": self._values(outputs) if isinstance(outputs, dict) else {}}]

    def _values(self, outputs: dict[str, Any]) -> dict[str, Any]:
        found = {}
        for name, value in outputs.items():
            if name in ("sequences", *CACHE_NAMES):
                continue
            if not isinstance(value, tuple):
                found.update(sketches(value, f"output.{name}", None))
                continue
            for step, item in enumerate(value):  # only the first has padding
                found.update(sketches(item, f"output.{name}[{step}]", None if step else self._mask))
        return found

    def _steps(self, rows: list[list[int]]) -> Iterator[dict[str, Any]]:
        is_prompt = isinstance(self._prompt, torch.Tensor) and not self.model.config.is_encoder_decoder
        start = self._prompt.shape[-1] if is_prompt else 1
        scores, model = self._scores(rows), {name: self._held[0].get(name) for name in _OF_THE_MODEL}
        for end in range(start, len(rows[0])):
            yield {
                **model,
                "is_drafted": True,
                "tokens": [row[:end] if end == start else row[end - 1 : end] for row in rows],
                "given": [] if end == start else [end - 1],
                "scores": scores.get(end - 1, []),
            }

    def _scores(self, rows: list[list[int]]) -> dict[int, list[Any]]:
        """By position. A call counts as far as its tokens are those that were kept."""
        found = {}
        position = (self._held[0].get("given") or [0])[0]
        for call in self._held:
            fed, scores = call.get("tokens") or [[]], call.get("scores") or [[]]
            for column in range(-len(fed[0]), 0):
                if position >= len(rows[0]) or [row[column] for row in fed] != [row[position] for row in rows]:
                    break
                if -column <= len(scores[0]):
                    found[position] = [[row[column]] for row in scores]
                position += 1
        return found
