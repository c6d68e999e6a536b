"""Contrastive search: of the likeliest tokens, the one whose hidden state is least like the earlier ones."""

from typing import Any

import torch

from kvcompat.generation.search.stepper import Search, Stepper
from kvcompat.history.defaults import default
from kvcompat.host.cache import given_cache
from kvcompat.legacy.beams import listed


def run(
    model: Any, ids: torch.Tensor, search: Search, count: int, alpha: float, streamer: Any, kwargs: dict[str, Any]
) -> Any:
    stepper, batch, ends = Stepper(model, search, kwargs | {"use_cache": True}), len(ids), listed(search.eos_token_id)
    mask = kwargs.get(f"{stepper.prefix}attention_mask")
    outputs, rows = stepper.step(ids, output_hidden_states=True), None
    if given_cache(stepper.kwargs) is None:
        raise ValueError(f"Contrastive search needs a cache, and {type(model).__name__} returns none.")
    earlier, logits = _directions(outputs, stepper), outputs.logits[:, -1]
    is_hidden = earlier.new_zeros(earlier.shape[:2], dtype=torch.bool)
    if mask is not None and mask.shape == is_hidden.shape and not default("contrastive.sees_padding", search.release):
        is_hidden = mask.to(earlier.device) == 0
    stepper.repeat(count, batch)

    is_running, firsts = ids.new_ones(batch, dtype=torch.bool), torch.arange(batch, device=ids.device) * count
    while stepper.goes_on(not is_running.any()):
        logits = logits.to(ids.device, torch.float32, copy=True)
        scores = search.processors(ids, logits)
        stepper.report(outputs, rows, scores=scores, logits=logits)
        chances, candidates = scores.softmax(-1).topk(count)
        tried = torch.cat((ids.repeat_interleave(count, dim=0), candidates.view(-1, 1)), dim=1)
        outputs = stepper.step(tried, output_hidden_states=True)
        directions = _directions(outputs, stepper)[:, -1:]
        likeness = (directions.view(batch, count, -1) @ earlier.mT).masked_fill(is_hidden[:, None], -torch.inf)
        rows = firsts + ((1 - alpha) * chances - alpha * likeness.amax(-1).to(ids.device)).argmax(-1)
        stepper.choose(rows.repeat_interleave(count), batch * count)
        earlier, logits = torch.cat((earlier, directions[rows]), dim=1), outputs.logits[rows, -1]
        is_hidden = torch.nn.functional.pad(is_hidden, (0, 1))

        tokens = tried[rows, -1].where(is_running, int(search.pad_token_id)) if ends else tried[rows, -1]
        ids = torch.cat((ids, tokens[:, None]), dim=1)
        if streamer is not None:
            streamer.put(tokens.cpu())
        is_stopped = torch.as_tensor(search.criteria(ids, stepper.reported.get("scores")), device=ids.device)
        is_running &= ~(is_stopped | torch.isin(tokens, tokens.new_tensor(ends)))
    if streamer is not None:
        streamer.end()
    stepper.choose(firsts, batch * count)
    stepper.drop_last(earlier.shape[1])
    return stepper.result("ContrastiveSearch", ids)


def _directions(outputs: Any, stepper: Stepper) -> torch.Tensor:
    states = outputs[f"{stepper.prefix}hidden_states"][-1]
    return states / states.norm(dim=-1, keepdim=True)
