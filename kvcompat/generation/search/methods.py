"""The searches as the public methods that they once were."""

from typing import Any

import torch
from transformers import LogitsProcessorList, MaxLengthCriteria, StoppingCriteriaList

from kvcompat import history
from kvcompat.bridge import state
from kvcompat.dating.functions import named
from kvcompat.generation.search import beams, contrastive
from kvcompat.generation.search.stepper import REPORTING, Search
from kvcompat.history.releases import before
from kvcompat.host.cache import find_keyword

_SHARED = "pad_token_id", "eos_token_id", *(name for name in REPORTING if name != "output_logits")
_OF_BEAMS = "logits_processor", "stopping_criteria", "max_length", *_SHARED, "synced_gpus"
_OF_SAMPLED = *_OF_BEAMS[:2], "logits_warper", *_OF_BEAMS[2:]
_OF_CONTRASTIVE = "logits_processor", "logits_warper", "stopping_criteria", *_SHARED, "synced_gpus", "streamer"


def _search(model: Any, kwargs: dict[str, Any]) -> Search:
    """It leaves the model's own arguments in `kwargs`."""
    given = {name: kwargs.pop(name, None) for name in ("pad_token_id", "eos_token_id", *REPORTING)}
    criteria = StoppingCriteriaList(kwargs.pop("stopping_criteria", None) or ())
    if given["eos_token_id"] is None:  # 4.39 and 4.40 name it only there
        given["eos_token_id"] = next((it.eos_token_id for it in criteria if hasattr(it, "eos_token_id")), None)
    given = {name: getattr(model.generation_config, name, None) if it is None else it for name, it in given.items()}
    if (limit := kwargs.pop("max_length", None)) is not None and criteria.max_length is None:
        criteria.append(MaxLengthCriteria(limit))
    for name in ("sequential", "low_memory"):  # they changed no result
        kwargs.pop(name, None)
    if find_keyword(kwargs) is None:
        kwargs["past_key_values"] = None
    return Search(
        min(state.date_for(model).last, before(history.MERGED_LOOPS)),
        LogitsProcessorList(kwargs.pop("logits_processor", None) or ()),
        criteria,
        given["pad_token_id"],
        given["eos_token_id"],
        {name for name in REPORTING if given[name]},
        is_hosts=False,
        synced_gpus=bool(kwargs.pop("synced_gpus", False)),
    )


def beam_search(self: Any, input_ids: torch.Tensor, beam_scorer: Any, *args: Any, **kwargs: Any) -> Any:
    kwargs = named(_OF_BEAMS, args, kwargs)
    return beams.run(self, input_ids, beam_scorer, _search(self, kwargs), None, kwargs)


def beam_sample(self: Any, input_ids: torch.Tensor, beam_scorer: Any, *args: Any, **kwargs: Any) -> Any:
    kwargs = named(_OF_SAMPLED, args, kwargs)
    warpers = LogitsProcessorList(kwargs.pop("logits_warper", None) or ())
    return beams.run(self, input_ids, beam_scorer, _search(self, kwargs), warpers, kwargs)


def contrastive_search(
    self: Any, input_ids: torch.Tensor, top_k: int = 1, penalty_alpha: float = 0, *args: Any, **kwargs: Any
) -> Any:
    kwargs = named(_OF_CONTRASTIVE, args, kwargs)
    streamer, search = kwargs.pop("streamer", None), _search(self, kwargs)
    search.processors += kwargs.pop("logits_warper", None) or ()
    with torch.no_grad():
        return contrastive.run(self, input_ids, search, top_k, penalty_alpha, streamer, kwargs)


PUBLIC = {
    "beam_search": beam_search,
    "group_beam_search": beam_search,
    "beam_sample": beam_sample,
    "contrastive_search": contrastive_search,
}
