"""The tokens as the model sees them. The host knows only the caller's input, which may be just the last turn."""

from dataclasses import dataclass

import torch

from kvcompat.caches.token_log import TokenLog, decode


def has_ended(generated: torch.Tensor, ends: list[int]) -> torch.Tensor:
    """For each token, whether it or an earlier one is an EOS."""
    return torch.isin(generated, generated.new_tensor(ends)).cummax(dim=1).values


@dataclass
class Conversation:
    #: All that precedes the first generated token, as a `TokenLog` holds it, with a row for each of the host's.
    prompt: torch.Tensor
    #: How many columns the host's own sequences begin with, and whether they are the prompt's.
    width: int
    is_as_given: bool
    offset: torch.Tensor | None
    pad: int
    ends: list[int]

    def generated(self, sequences: torch.Tensor) -> torch.Tensor:
        return sequences[:, self.width :].to(self.prompt.device)

    def length(self, sequences: torch.Tensor) -> int:
        return self.prompt.shape[1] + sequences.shape[1] - self.width

    def tokens(self, sequences: torch.Tensor) -> torch.Tensor:
        copies = len(sequences) // len(self.prompt)  # contrastive search has a row for each candidate
        prompt = self.prompt if copies == 1 else self.prompt.repeat_interleave(copies, dim=0)
        return torch.cat((prompt, self.generated(sequences)), dim=1)

    def ids(self, sequences: torch.Tensor) -> torch.Tensor:
        """With a real id wherever `tokens` has padding or an unknown token."""
        return decode(self.tokens(sequences), self.pad)

    def is_running(self, sequences: torch.Tensor) -> torch.Tensor:
        return ~has_ended(self.generated(sequences), self.ends).any(dim=1)

    def log(self, sequences: torch.Tensor, seen: int) -> TokenLog:
        return TokenLog((self.tokens(sequences),), seen, self.offset)
