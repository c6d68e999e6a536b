"""The classes with which beam search kept its books, for loops that still use them."""

from collections import UserDict
from typing import Any

import torch
from transformers import LogitsProcessor

from kvcompat.dating.callers import caller_date
from kvcompat.history.defaults import default
from kvcompat.patching import journal


class BeamHypotheses:
    """The best sequences that have ended, for one row of a batch."""

    def __init__(self, num_beams: int, length_penalty: float, early_stopping: Any, max_length: Any = None) -> None:
        if not isinstance(early_stopping, bool) and max_length is None:
            raise ValueError(f"With early_stopping={early_stopping!r}, beam search needs a `max_length`.")
        self.num_beams, self.length_penalty = num_beams, length_penalty
        self.early_stopping, self.max_length = early_stopping, max_length
        #: Each one's score, its tokens, and the beams that it went through.
        self.beams: list[tuple[float, torch.Tensor, Any]] = []
        self.worst_score = 1e9

    def __len__(self) -> int:
        return len(self.beams)

    def add(self, hyp: Any, sum_logprobs: float, beam_indices: Any = None, generated_len: int | None = None) -> None:
        score = sum_logprobs / (generated_len or hyp.shape[-1]) ** self.length_penalty
        if len(self) >= self.num_beams and not score > self.worst_score:
            return
        self.beams.append((score, hyp, beam_indices))
        scores = [beam[0] for beam in self.beams]
        if len(self) > self.num_beams:
            del self.beams[scores.index(min(scores))]
        self.worst_score = min(beam[0] for beam in self.beams)

    def is_done(self, best_sum_logprobs: float, cur_len: int, decoder_prompt_len: int = 0) -> bool:
        """Whether no running beam is expected to beat these."""
        if len(self) < self.num_beams or self.early_stopping is True:
            return len(self) >= self.num_beams
        may_grow = self.early_stopping is not False and self.length_penalty > 0
        length = (self.max_length if may_grow else cur_len) - decoder_prompt_len
        return self.worst_score >= best_sum_logprobs / length**self.length_penalty


class BeamScorer:
    """What `BeamSearchScorer` and the user's own scorers derive from."""


class BeamSearchScorer(BeamScorer):
    def __init__(
        self,
        batch_size: int,
        num_beams: int,
        device: Any,
        length_penalty: float = 1.0,
        do_early_stopping: bool | str = False,
        num_beam_hyps_to_keep: int = 1,
        num_beam_groups: int = 1,
        max_length: int | None = None,
    ) -> None:
        if not isinstance(num_beams, int) or num_beams < 2 or num_beams % num_beam_groups:
            raise ValueError(f"`num_beams` is {num_beams}, and must be above 1 and a multiple of `num_beam_groups`.")
        self.num_beams, self.num_beam_groups, self.group_size = num_beams, num_beam_groups, num_beams // num_beam_groups
        self.device, self.length_penalty, self.do_early_stopping = device, length_penalty, do_early_stopping
        self.num_beam_hyps_to_keep = num_beam_hyps_to_keep
        settings = self.group_size, length_penalty, do_early_stopping, max_length
        self._beam_hyps = [BeamHypotheses(*settings) for _ in range(batch_size * num_beam_groups)]
        self._done = torch.zeros(len(self._beam_hyps), dtype=torch.bool, device=device)

    @property
    def is_done(self) -> torch.Tensor:
        return self._done.all()

    def process(
        self,
        input_ids: torch.Tensor,
        next_scores: torch.Tensor,
        next_tokens: torch.Tensor,
        next_indices: torch.Tensor,
        pad_token_id: Any = None,
        eos_token_id: Any = None,
        beam_indices: Any = None,
        group_index: int = 0,
        decoder_prompt_len: int = 0,
    ) -> UserDict[str, Any]:
        """Of each row's ranked candidates, those that end are set aside, and the best of the others go on."""
        size, length, ends = self.group_size, input_ids.shape[-1] + 1, listed(eos_token_id)
        places, is_done = range(group_index, len(self._beam_hyps), self.num_beam_groups), self._done.tolist()
        if len(input_ids) // size != len(places):
            raise ValueError(f"This scorer is for {len(places) * size} beams, and was given {len(input_ids)}.")
        is_any_done = any(is_done[place] for place in places)
        if is_any_done and (pad_token_id is None or not ends):
            raise ValueError("A row that has ended needs an `eos_token_id` and a `pad_token_id`.")
        has_ended = self._done[group_index :: self.num_beam_groups, None].to(next_tokens.device, copy=True)
        candidates = zip(places, next_scores.tolist(), next_tokens.tolist(), next_indices.tolist(), strict=True)
        for row, (place, scores, tokens, beams) in enumerate(candidates):
            if is_done[place]:
                continue
            for rank in (rank for rank, token in enumerate(tokens[:size]) if token in ends):
                beam = row * size + beams[rank]
                path = None if beam_indices is None else (*beam_indices[beam], beam)
                self._beam_hyps[place].add(input_ids[beam].clone(), scores[rank], path, length - decoder_prompt_len)
            if sum(token not in ends for token in tokens) < size:
                raise ValueError(f"Too many of the candidates {tokens} end the sequence: {size} must go on.")
            self._done[place] = self._beam_hyps[place].is_done(max(scores), length, decoder_prompt_len)
        # Picked on the device, since the lists would have to be uploaded.
        is_end = sum((next_tokens == end for end in ends), torch.zeros_like(next_tokens))
        ranks = is_end.sort(stable=True).indices[:, :size]
        firsts = torch.arange(len(places), device=ranks.device)[:, None] * size
        kinds = {
            "next_beam_scores": (next_scores, 0),
            "next_beam_tokens": (next_tokens, int(pad_token_id) if is_any_done else 0),
            "next_beam_indices": (next_indices + firsts, 0),
        }
        return UserDict(
            {name: it.gather(1, ranks).masked_fill(has_ended, idle).flatten() for name, (it, idle) in kinds.items()}
        )

    def finalize(
        self,
        input_ids: torch.Tensor,
        final_beam_scores: torch.Tensor,
        final_beam_tokens: Any,
        final_beam_indices: Any,
        max_length: int | None,
        pad_token_id: Any = None,
        eos_token_id: Any = None,
        beam_indices: Any = None,
        decoder_prompt_len: int = 0,
    ) -> UserDict[str, Any]:
        is_done, groups = self._done.tolist(), self.num_beam_groups
        for beam, (tokens, score) in enumerate(zip(input_ids, final_beam_scores.tolist(), strict=True)):
            if not is_done[place := beam // self.group_size]:
                path = None if beam_indices is None else beam_indices[beam]
                self._beam_hyps[place].add(tokens, score, path, len(tokens) - decoder_prompt_len)
        best = []
        for first in range(0, len(self._beam_hyps), groups):
            ended = (beam for group in self._beam_hyps[first : first + groups] for beam in group.beams)
            best += sorted(ended, key=lambda beam: beam[0])[::-1][: self.num_beam_hyps_to_keep]
        scores, rows, paths = zip(*best, strict=True)
        if pad_token_id is None and len(set(map(len, rows))) > 1:
            raise ValueError("Sequences of several lengths need a `pad_token_id`.")
        width = min(max(map(len, rows)) + 1, max_length or 1 << 30)
        sequences = _padded([[*row.tolist(), *listed(eos_token_id)[:1]] for row in rows], width, pad_token_id)
        return UserDict(
            sequences=input_ids.new_tensor(sequences),
            sequence_scores=torch.tensor(scores, dtype=torch.float32, device=self.device),
            beam_indices=None if paths[0] is None else input_ids.new_tensor(_padded(paths, width, -1)),
        )


def listed(tokens: Any) -> list[int]:
    return [] if tokens is None else torch.as_tensor(tokens).flatten().tolist()


def _padded(rows: Any, width: int, filler: Any) -> list[list[int]]:
    return [[*map(int, row), *[int(filler or 0)] * width][:width] for row in rows]


class HammingDiversityLogitsProcessor(LogitsProcessor):
    """Makes a token less likely for each beam of an earlier group that has just taken it."""

    def __init__(self, diversity_penalty: float, num_beams: int, num_beam_groups: int) -> None:
        if not (diversity_penalty > 0 and 2 <= num_beam_groups <= num_beams):
            raise ValueError("Grouped beams need a `diversity_penalty` above 0, and from 2 to `num_beams` groups.")
        self._diversity_penalty, self._num_beams = diversity_penalty, num_beams
        self._num_sub_beams = num_beams // num_beam_groups

    def __call__(self, input_ids: Any, scores: torch.Tensor, current_tokens: Any, beam_group_idx: int) -> torch.Tensor:
        taken = current_tokens.view(-1, self._num_beams)[:, : beam_group_idx * self._num_sub_beams].to(scores.device)
        counts = scores.new_zeros(len(taken), scores.shape[-1]).scatter_add_(1, taken, scores.new_ones(taken.shape))
        return scores - self._diversity_penalty * counts.repeat_interleave(self._num_sub_beams, dim=0)


#: On hypotheses: whether their length is that of the whole sequence, without its last token.
COUNTS_PROMPT = "_kvcompat_counts_prompt"


def follow_callers(hypotheses: Any) -> None:
    """Make such a class, ours or the host's, measure lengths as the release of the code that builds it did."""

    def building(original: Any) -> Any:
        def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
            original(self, *args, **kwargs)
            vars(self)[COUNTS_PROMPT] = default("beams.length_counts_prompt", caller_date().last)

        return __init__

    def without(keyword: str, place: int) -> Any:
        def make(original: Any) -> Any:
            def method(self: Any, *args: Any, **kwargs: Any) -> Any:
                if vars(self).get(COUNTS_PROMPT):
                    args, _ = args[:place], kwargs.pop(keyword, None)
                return original(self, *args, **kwargs)

            return method

        return make

    journal.wrap(hypotheses, "__init__", building)
    journal.wrap(hypotheses, "add", without("generated_len", 3))
    journal.wrap(hypotheses, "is_done", without("decoder_prompt_len", 2))
