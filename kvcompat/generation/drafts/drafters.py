"""Guesses at the tokens that come next. They decide only how fast `generate` is, never what it gives."""

from typing import Any, Protocol

import torch

from kvcompat.caches.token_log import PAD, decode

# Of the places where the last token has occurred, the one with the longest matching run before it wins.
_LONGEST_RUN = 8


class Drafter(Protocol):
    def draft(self, tokens: torch.Tensor, most: int, is_running: torch.Tensor) -> torch.Tensor:
        """[rows, at most `most`]. The rows advance together, so the shortest guess of a running row counts."""


class PromptLookup:
    def __init__(self, count: int, longest_run: int | None) -> None:
        self.count, self.longest_run = count, longest_run or _LONGEST_RUN

    def draft(self, tokens: torch.Tensor, most: int, is_running: torch.Tensor) -> torch.Tensor:
        width = tokens.shape[1]
        if width < 2:
            return tokens[:, :0]
        is_matching = (tokens[:, :-1] == tokens[:, -1:]) & (tokens[:, 1:] >= 0)
        runs = is_matching.long()
        for back in range(1, min(self.longest_run, width - 1)):
            is_matching[:, back - 1] = False
            is_matching[:, back:] &= tokens[:, : -1 - back] == tokens[:, -1 - back, None]
            runs += is_matching
        longest, place = runs.max(dim=1)
        places = place[:, None] + torch.arange(1, min(self.count, most) + 1, device=tokens.device)
        guess = tokens.gather(1, places.clamp(max=width - 1))
        is_usable = (places < width) & (guess >= 0) & (longest[:, None] > 0)
        return guess[:, : int((is_usable | ~is_running[:, None]).all(0).cumprod(0).sum())].clamp(min=0)


class Assistant:
    """A smaller model with the same vocabulary. It guesses further while it is right."""

    def __init__(self, model: Any, pad: int) -> None:
        self.model, self.pad, self.cache, self.count = model, pad, None, 5
        self._all_accepted_at = 0

    def draft(self, tokens: torch.Tensor, most: int, is_running: torch.Tensor) -> torch.Tensor:
        if self._all_accepted_at:
            self.count = self.count + 2 if tokens.shape[1] > self._all_accepted_at else max(self.count - 1, 1)
        history = tokens.to(self.model.device)
        outputs = self.model.generate(
            decode(history, 0),
            attention_mask=(history != PAD).long(),
            past_key_values=self.cache,
            cache_input="history",
            max_new_tokens=min(self.count, most),
            do_sample=False,
            num_beams=1,
            pad_token_id=self.pad,
            return_dict_in_generate=True,
        )
        self.cache, self._all_accepted_at = outputs.past_key_values, outputs.sequences.shape[1]
        return outputs.sequences[:, tokens.shape[1] :].to(tokens.device)
