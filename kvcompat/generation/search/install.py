"""Have `generate` run a search of ours, or the user's own, where the host's would not give the old result."""

import importlib
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from transformers import GenerationConfig, GenerationMixin, LogitsProcessorList

from kvcompat.bridge import state
from kvcompat.dating.dates import Date
from kvcompat.dating.functions import Method
from kvcompat.dating.origin import users_method
from kvcompat.errors import CompatError
from kvcompat.generation.old import loops
from kvcompat.generation.search import beams, contrastive, methods, vectorised
from kvcompat.generation.search.stepper import REPORTING, Search
from kvcompat.generation.settings import dated_call
from kvcompat.history.defaults import default
from kvcompat.host import capabilities
from kvcompat.host import generation as host
from kvcompat.host.version import RELEASE
from kvcompat.legacy import beams as scorers
from kvcompat.legacy.attributes import revive
from kvcompat.patching import journal

_SEES_PADDING = "contrastive.sees_padding"
_BEFORE_DIVERSITY = "UnbatchedClassifierFreeGuidanceLogitsProcessor", "SequenceBiasLogitsProcessor"


def install() -> None:
    scorers.follow_callers(scorers.BeamHypotheses)
    with suppress(ImportError):
        scorers.follow_callers(importlib.import_module("transformers.generation.beam_search").BeamHypotheses)
    vectorised.install()
    for name, method in methods.PUBLIC.items():
        is_stub = capabilities.has_merged_loops and not users_method(GenerationMixin, name)
        revive(GenerationMixin, name, method, replaces=is_stub)
    if not capabilities.has_merged_loops:
        name = "_beam_sample" if "_beam_sample" in host.LOOPS else "beam_sample"
        _wrap(name, _sampling_as_before)
    else:
        _wrap("_beam_search", partial(_choosing, _beams))
        _wrap("_sample", partial(_choosing, _contrastive))
        journal.wrap(GenerationConfig, "get_generation_mode", _disguising)


def are_needed(model: Any, kwargs: dict[str, Any]) -> bool:
    """For a caller of any date: the host would pass over the user's search, or refuse for want of a download."""
    config = kwargs.get("generation_config") or getattr(model, "generation_config", None)
    alpha, groups, beams = (
        kwargs.get(it, getattr(config, "__dict__", {}).get(it))
        for it in ("penalty_alpha", "num_beam_groups", "num_beams")
    )
    if not (alpha or (beams or 1) > 1):
        return False
    is_grouped = (groups or 1) > 1
    is_missing = (alpha and capabilities.downloads_contrastive) or (is_grouped and capabilities.downloads_groups)
    is_refused = bool(is_missing) and not kwargs.get("trust_remote_code")
    return is_refused or any(users_method(model, name) for name in methods.PUBLIC)


def _wrap(name: str, make: Any) -> None:
    if not users_method(GenerationMixin, name):
        journal.wrap(GenerationMixin, name, make)


def _sampling_as_before(original: Method) -> Method:
    def beam_sample(self: Any, *args: Any, **kwargs: Any) -> Any:
        warped_totals = default("beams.warps_totals", state.date_for(self).last)
        is_changed = warped_totals and not default("beams.warps_totals", RELEASE)
        return (methods.beam_sample if is_changed else original)(self, *args, **kwargs)

    return beam_sample


def _disguising(original: Method) -> Method:
    """The host would download these. It sets up a plain search instead, whose loop we then take over."""

    def get_generation_mode(self: Any, *args: Any, **kwargs: Any) -> Any:
        mode = original(self, *args, **kwargs)
        plain = {"contrastive_search": "greedy_search", "group_beam_search": "beam_search"}.get(mode.value)
        return type(mode)(plain) if plain and dated_call.get() else mode

    return get_generation_mode


def _choosing(ours: Any, original: Method) -> Method:
    def loop(self: Any, input_ids: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        call, result = dated_call.get(), None
        if "generation_config" in kwargs and call is not None and call.model is self:
            result = ours(self, input_ids, call.date, dict(kwargs))
        return original(self, input_ids, *args, **kwargs) if result is None else result

    return loop


def _search(date: Date, kwargs: dict[str, Any]) -> Search:
    """It leaves the model's own arguments in `kwargs`."""
    config = kwargs.pop("generation_config")
    ends = scorers.listed(config.eos_token_id)
    for name in ("beam_scorer", "logits_warper", "streamer", "tokenizer"):
        kwargs.pop(name, None)
    return Search(
        min(date.last, RELEASE),
        kwargs.pop("logits_processor"),
        kwargs.pop("stopping_criteria"),
        next(iter(scorers.listed(config.pad_token_id) + ends), None),
        ends,
        {name for name in REPORTING if getattr(config, name, None)},
        is_hosts=True,
        synced_gpus=bool(kwargs.pop("synced_gpus", False)),
    )


def _contrastive(model: Any, ids: torch.Tensor, date: Date, kwargs: dict[str, Any]) -> Any:
    config, streamer, mask = kwargs["generation_config"], kwargs.get("streamer"), kwargs.get("attention_mask")
    if config.do_sample or not (config.penalty_alpha and (config.top_k or 0) > 1):
        return None
    if users_method(model, "contrastive_search"):
        settings = {"top_k": config.top_k, "penalty_alpha": config.penalty_alpha}
        return model.contrastive_search(ids, **settings, **loops.as_it_was_called(ids, kwargs))
    is_padded = mask is not None and not model.config.is_encoder_decoder and not mask.all()
    if is_padded and date.is_old and default(_SEES_PADDING, date.first) and not default(_SEES_PADDING, RELEASE):
        raise CompatError(
            f"{date.module} is dated {date}. Contrastive search then compared each token with the hidden states of "
            "padding too, which differ from release to release. Generate the rows one at a time, with no padding."
        )
    return contrastive.run(model, ids, _search(date, kwargs), config.top_k, config.penalty_alpha, streamer, kwargs)


def _beams(model: Any, ids: torch.Tensor, date: Date, kwargs: dict[str, Any]) -> Any:
    config = kwargs["generation_config"]
    groups = config.num_beam_groups or 1
    name = "group_beam_search" if groups > 1 else "beam_sample" if config.do_sample else "beam_search"
    is_users = users_method(model, name) is not None
    is_old = default("beams.scorer", date.last) or default("beams.length_counts_prompt", date.first)
    if not (is_users or groups > 1 or (date.is_old and is_old)):
        return None
    settings = config.length_penalty, config.early_stopping, config.num_return_sequences, groups, config.max_length
    scorer = scorers.BeamSearchScorer(len(ids) // config.num_beams, config.num_beams, ids.device, *settings)
    for hypotheses in scorer._beam_hyps:
        vars(hypotheses)[scorers.COUNTS_PROMPT] = default("beams.length_counts_prompt", date.last)
    if groups > 1:
        kwargs["logits_processor"] = _with_diversity(kwargs["logits_processor"], config)
    if is_users:
        kwargs.pop("beam_scorer", None)
        return getattr(model, name)(ids, scorer, **loops.as_it_was_called(ids, kwargs))

    warpers = None
    if config.do_sample:
        for setting in ("beams.samples_from_all", "beams.warps_totals"):
            date.default(setting, "how beams are sampled")
        kwargs["logits_processor"], warpers = loops.apart(kwargs["logits_processor"], kwargs.get("logits_warper"))
    search = _search(date, kwargs)
    result = beams.run(model, ids, scorer, search, warpers, kwargs)
    lengths = {len(beam[1]) for hypotheses in scorer._beam_hyps for beam in hypotheses.beams}
    if config.length_penalty and (lengths != {config.max_length} or search.reports("scores")):
        date.default("beams.length_counts_prompt", "whether the length of a beam includes its prompt")
    return result


def _with_diversity(processors: Any, config: Any) -> Any:
    kinds = [type(it).__name__ for it in processors]
    if config.do_sample:
        raise ValueError("Grouped beams cannot be sampled. Set do_sample=False, or num_beam_groups=1.")
    if scorers.HammingDiversityLogitsProcessor.__name__ in kinds:
        return processors
    settings = config.diversity_penalty, config.num_beams, config.num_beam_groups
    place = sum(map(kinds.count, _BEFORE_DIVERSITY))
    return LogitsProcessorList(
        [*processors[:place], scorers.HammingDiversityLogitsProcessor(*settings), *processors[place:]]
    )
