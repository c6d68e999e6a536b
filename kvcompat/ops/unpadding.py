"""Between a padded batch and the run of its real tokens, which is what flash attention takes."""

import torch
from torch import nn


def layout_of(mask: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, int]:
    """The real tokens' places in the flattened batch, where each row's tokens start and end, and the longest row."""
    lengths = mask.count_nonzero(-1)
    return mask.flatten().nonzero()[:, 0], nn.functional.pad(lengths.cumsum(0), (1, 0)).int(), int(lengths.max())


def index_first_axis(input: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    return input[indices]


def unpad_input(
    hidden_states: torch.Tensor, attention_mask: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, int]:
    places, bounds, longest = layout_of(attention_mask)
    return hidden_states.flatten(0, 1)[places], places, bounds, longest


def pad_input(hidden_states: torch.Tensor, indices: torch.Tensor, batch: int, seqlen: int) -> torch.Tensor:
    padded = hidden_states.new_zeros(batch * seqlen, *hidden_states.shape[1:])
    return padded.index_copy(0, indices.long(), hidden_states).unflatten(0, (batch, seqlen))
