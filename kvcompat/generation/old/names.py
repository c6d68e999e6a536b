"""Classes and functions that have left `transformers.generation`."""

import importlib.util
from typing import Any

import torch
import transformers
from transformers import LogitsProcessor, TopKLogitsWarper, TopPLogitsWarper
from transformers.generation import logits_process, utils

from kvcompat.caches.crop import crop
from kvcompat.caches.pairs import Ownership, PairCache
from kvcompat.legacy.exports import export
from kvcompat.patching import journal

_OUTPUTS = {
    "GreedySearch": "Generate",
    "Sample": "Generate",
    "ContrastiveSearch": "Generate",
    "BeamSearch": "GenerateBeam",
    "BeamSample": "GenerateBeam",
}


class LogitsWarper(LogitsProcessor):
    """The base of the processors that only sampling applied."""


def top_k_top_p_filtering(
    logits: torch.Tensor,
    top_k: int = 0,
    top_p: float = 1.0,
    filter_value: float = -float("inf"),
    min_tokens_to_keep: int = 1,
) -> torch.Tensor:
    filters = [TopKLogitsWarper(top_k, filter_value, min_tokens_to_keep)] if top_k > 0 else []
    filters += [TopPLogitsWarper(top_p, filter_value, min_tokens_to_keep)] if 0 <= top_p <= 1 else []
    for keep in filters:
        logits = keep(None, logits)
    return logits


def _crop_past_key_values(model: Any, past_key_values: Any, maximum_length: Any = None, max_length: Any = None) -> Any:
    length = int(max_length if maximum_length is None else maximum_length)
    # Tuples were rebuilt, and so is the cache that stands for them.
    is_value = isinstance(past_key_values, PairCache) and past_key_values.ownership is not Ownership.IN_PLACE
    return crop(past_key_values.fork() if is_value else past_key_values, length)


def install() -> None:
    homes = transformers.generation, utils
    names: dict[str, Any] = {"top_k_top_p_filtering": top_k_top_p_filtering}
    for old, new in _OUTPUTS.items():
        for kind in (
            ("DecoderOnlyOutput", "EncoderDecoderOutput") if hasattr(utils, "GenerateDecoderOnlyOutput") else ()
        ):
            names[old + kind] = getattr(utils, old + kind, None) or getattr(utils, new + kind)
        if hasattr(utils, "GenerateDecoderOnlyOutput"):
            names[f"{old}Output"] = names[f"{old}DecoderOnlyOutput"] | names[f"{old}EncoderDecoderOutput"]
    for name, value in names.items():
        for home in homes:
            journal.add(home, name, value)
    journal.add(logits_process, "LogitsWarper", LogitsWarper)
    journal.add(transformers.generation, "LogitsWarper", logits_process.LogitsWarper)
    for name in ("LogitsWarper", "top_k_top_p_filtering"):
        export(name, getattr(transformers.generation, name))
    journal.add(utils, "_crop_past_key_values", _crop_past_key_values)
    if importlib.util.find_spec(name := "transformers.generation.candidate_generator"):
        journal.add(importlib.import_module(name), "_crop_past_key_values", _crop_past_key_values)
