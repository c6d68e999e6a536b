"""The host's own beam search, as it was in its first releases."""

from typing import Any

import torch
from transformers import GenerationMixin

from kvcompat.dating.functions import Method
from kvcompat.generation.settings import dated_call
from kvcompat.history.defaults import default
from kvcompat.host.version import RELEASE
from kvcompat.patching import journal

_SORTS, _STOPS_EACH = "beams.sorts_samples", "beams.stops_each_row"
_MAY_IMPROVE = "is_early_stop_heuristic_unsatisfied"


def install() -> None:
    if default("beams.scorer", RELEASE):
        return
    if default(_SORTS, RELEASE):
        journal.wrap(GenerationMixin, "_get_top_k_continuations", _in_drawn_order)
    if default(_STOPS_EACH, RELEASE):
        journal.wrap(GenerationMixin, "_update_finished_beams", _with_rows_open)
        check = staticmethod(_with_rows_open(GenerationMixin._check_early_stop_heuristic))
        journal.set(GenerationMixin, "_check_early_stop_heuristic", check)


def _in_drawn_order(original: Method) -> Method:
    """Sampled candidates were not sorted, so the first ones drawn were those that could end."""

    def choose(self: Any, **kwargs: Any) -> Any:
        call, totals, count = dated_call.get(), kwargs["accumulated_log_probs"], kwargs["beams_to_keep"]
        if not (call and call.date.is_old and kwargs["do_sample"]) or call.date.default(
            _SORTS, "how beams are sampled"
        ):
            return original(self, **kwargs)
        drawn = torch.multinomial(totals.softmax(-1), count)
        ranks = torch.zeros_like(totals).scatter(1, drawn, torch.arange(count, 0, -1).to(totals).expand_as(drawn))
        return totals.gather(1, drawn), *original(
            self, **kwargs | {"accumulated_log_probs": ranks, "do_sample": False}
        )[1:]

    return choose


def _with_rows_open(original: Method) -> Method:
    """A row that could not improve went on collecting sequences for as long as any other row could."""

    def step(*args: Any, **kwargs: Any) -> Any:
        if (call := dated_call.get()) and not default(_STOPS_EACH, call.date.last):
            kwargs[_MAY_IMPROVE] = torch.ones_like(kwargs[_MAY_IMPROVE])
        return original(*args, **kwargs)

    return step
