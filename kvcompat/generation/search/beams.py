"""Beam search with a scorer: plain, sampled or in groups."""

from typing import Any

import torch

from kvcompat.generation.search.stepper import Search, Stepper
from kvcompat.history.defaults import default
from kvcompat.legacy.beams import listed

_OUT_OF_REACH = -1e9


def run(model: Any, ids: torch.Tensor, scorer: Any, search: Search, warpers: Any, kwargs: dict[str, Any]) -> Any:
    """With `warpers`, even an empty list of them, the candidates are sampled."""
    stepper, beams, groups = Stepper(model, search, kwargs), scorer.num_beams, getattr(scorer, "num_beam_groups", 1)
    size, batch = beams // groups, len(scorer._beam_hyps) // groups
    if len(ids) != batch * beams:
        raise ValueError(f"This scorer is for {batch * beams} beams, and input_ids has {len(ids)} rows.")
    told = {"pad_token_id": search.pad_token_id, "eos_token_id": listed(search.eos_token_id) or None}
    if not default("beams.length_counts_prompt", search.release):
        told["decoder_prompt_len"] = ids.shape[1]
    places = torch.arange(len(ids), device=ids.device)
    members = places.view(batch, groups, size).transpose(0, 1).flatten(1)
    starts_with_all = warpers is not None and default("beams.samples_from_all", search.release)
    count = size * (2 if starts_with_all else max(2, 1 + len(listed(search.eos_token_id))))
    totals = (places % size != 0) * (0.0 if starts_with_all else _OUT_OF_REACH)
    #: For each group, the beams that each of its beams has come through.
    paths: list[Any] = [((),) * (batch * size)] * groups if search.reports("scores") else []

    is_done = False
    while stepper.goes_on(is_done):
        outputs = stepper.step(ids)
        logits = outputs.logits[:, -1].to(ids.device, torch.float32, copy=True)
        scores, tokens, sources = logits.log_softmax(-1), torch.zeros_like(places), torch.zeros_like(places)
        for group, rows in enumerate(members):
            among = {"current_tokens": tokens, "beam_group_idx": group} if groups > 1 else {}
            own = search.processors(ids[rows], scores[rows], **among)
            scores[rows], candidates = _candidates(ids[rows], own, totals[rows], search, warpers)
            best, picks = _best(candidates.view(batch, -1), count, is_sampled=warpers is not None)
            ranked = best, picks % scores.shape[-1], picks // scores.shape[-1]
            among = {"group_index": group} if groups > 1 else {}
            kept = scorer.process(ids[rows], *ranked, beam_indices=sum(paths, ()) or None, **told, **among)
            came_from = kept["next_beam_indices"]
            totals[rows], tokens[rows] = kept["next_beam_scores"], kept["next_beam_tokens"]
            sources[rows] = rows[came_from]
            if paths:
                paths[group] = tuple((*paths[group][beam], beam) for beam in came_from.tolist())
        stepper.report(outputs, scores=scores, logits=logits)
        stepper.choose(sources, len(ids))
        ids = torch.cat((ids[sources], tokens[:, None]), dim=1)
        is_done = bool(scorer.is_done or torch.as_tensor(search.criteria(ids, stepper.reported.get("scores"))).all())

    limit = search.criteria.max_length
    ended = scorer.finalize(ids, totals, *ranked[1:], max_length=limit, beam_indices=sum(paths, ()) or None, **told)
    final_scores = ended["sequence_scores"] if paths else None
    kind = "BeamSearch" if warpers is None else "BeamSample"
    return stepper.result(kind, ended["sequences"], sequences_scores=final_scores, beam_indices=ended["beam_indices"])


def _candidates(ids: Any, scores: Any, totals: Any, search: Search, warpers: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """The scores of a step, and those of each whole sequence that it could make."""
    warped = scores if warpers is None else warpers(ids, scores)
    if warpers is not None and default("beams.warps_totals", search.release):
        return warped, warpers(ids, scores + totals[:, None])
    return warped, warped + totals[:, None]


def _best(candidates: torch.Tensor, count: int, is_sampled: bool) -> tuple[torch.Tensor, torch.Tensor]:
    if not is_sampled:
        return candidates.topk(count)
    drawn = torch.multinomial(candidates.softmax(-1), count)
    scores, order = candidates.gather(1, drawn).sort(descending=True)
    return scores, drawn.gather(1, order)
