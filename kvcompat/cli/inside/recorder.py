"""Writing down each model call, as a line of JSON. `kvcompat.cli.recording.RecordedCall` describes the fields.

Each thread of each process appends to its own file as it goes, so nothing is kept in memory, or lost at a hard exit.
"""

from __future__ import annotations

import functools
import json
import os
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from typing import Any

import torch
import transformers

from .calls import around_model_calls, cache_among, stored_pairs
from .seeds import generator_state, load_without_drawing

LEADERS = 5
_BLOCK = 1 << 22  # logits that are summarised at a time


def record_into(folder: str) -> None:
    recorder = Recorder(folder)
    around_model_calls(recorder.observe)
    mixin = transformers.GenerationMixin
    mixin.generate = recorder.around_generate(mixin.generate)
    load_without_drawing(transformers.PreTrainedModel)


class Recorder:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._weights: weakref.WeakKeyDictionary[Any, float] = weakref.WeakKeyDictionary()
        self._thread = threading.local()

    def observe(self, model: Any, arguments: dict[str, Any], call: Callable[[], Any]) -> Any:
        self._thread.calls = self._calls() + 1
        fed = self._read(self._inputs, model, arguments)  # now, since the call may change them
        try:
            outputs = call()
        except Exception as error:
            self._write({**fed, "error": type(error).__name__})
            raise
        self._write({**fed, **self._read(_results, outputs, arguments)})
        return outputs

    def around_generate(self, original: Any) -> Any:
        """The last token that `generate` picks is fed to no call, and nor is its choice among beams."""

        @functools.wraps(original)
        def generate(*args: Any, **kwargs: Any) -> Any:
            before = self._calls()
            outputs = original(*args, **kwargs)
            sequences, steps = getattr(outputs, "sequences", outputs), self._calls() - before
            if isinstance(sequences, torch.Tensor) and steps:
                self._write({"generated": sequences[..., -steps:].tolist(), "generator": generator_state()})
            return outputs

        return generate

    def _calls(self) -> int:
        return getattr(self._thread, "calls", 0)

    def _read(self, reader: Callable[..., dict[str, Any]], *args: Any) -> dict[str, Any]:
        try:
            with torch.no_grad():
                return reader(*args)
        except Exception:  # the program might catch it, and the gap in the recording would pass for agreement
            return {"fault": traceback.format_exc(limit=-1)}

    def _write(self, fields: dict[str, Any]) -> None:
        origin = {"release": transformers.__version__, "rank": os.environ.get("RANK"), "time": time.time()}
        with open(os.path.join(self._folder, f"{os.getpid()}-{threading.get_ident()}.jsonl"), "a") as file:
            file.write(json.dumps({**origin, **fields}, separators=(",", ":")) + "\n")

    def _inputs(self, model: Any, arguments: dict[str, Any]) -> dict[str, Any]:
        if model not in self._weights:
            self._weights[model] = _checksum(model)
        prefix = "decoder_" if arguments.get("decoder_input_ids") is not None else ""
        tokens, mask = _matrix(arguments.get(f"{prefix}input_ids")), _mask(arguments)
        positions = _matrix(arguments.get("position_ids"))
        if positions is not None and mask is not None and mask.shape[1] >= positions.shape[1]:
            positions = positions.where(mask[:, -positions.shape[1] :].to(positions.device), positions.new_tensor(-1))
        pairs = stored_pairs(cache_among(arguments))
        return {
            "model": type(model).__name__,
            "dtype": next((_name(weight.dtype) for weight in model.parameters() if weight.is_floating_point()), None),
            "weights": self._weights[model],
            "window": getattr(model.config, "sliding_window", None),
            "generator": generator_state(),
            "tokens": None if tokens is None or tokens.is_floating_point() else tokens.tolist(),
            "positions": None if positions is None else positions.tolist(),
            "padding": [] if mask is None or mask.all() else (~mask).sum(1).tolist(),
            "given": [keys.shape[-2] for keys, _ in pairs],
            "contents": [_sums(pair) for pair in pairs],
        }


def _results(outputs: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    fields = outputs if isinstance(outputs, dict) else dict(enumerate(_as_tuple(outputs)))
    numbers = [item for item in fields.values() if isinstance(item, torch.Tensor) and item.is_floating_point()]
    scores = fields.get("logits")
    if not isinstance(scores, torch.Tensor):
        scores = next((item for item in numbers if item.dim() > 1), None)
    pairs = stored_pairs(cache_among(outputs))
    newest = [item[..., -1, :] for item in (pairs[0] if pairs else ()) if isinstance(item, torch.Tensor)]
    return {
        "stored": [keys.shape[-2] for keys, _ in pairs],
        "newest": _sums(newest),
        "computed_in": sorted({_name(item.dtype) for item in numbers + newest}),
        "loss": next((item.item() for item in numbers if item.dim() == 0), None),
        "scores": [] if scores is None else _summaries(scores, _mask(arguments)),
    }


def _summaries(scores: torch.Tensor, mask: torch.Tensor | None) -> list[list[Any]]:
    """For each row and position: the leading ids, their logits, the log-sum-exp of all logits, and the lowest."""
    rows = scores.reshape(len(scores), -1, scores.shape[-1]) if scores.dim() != 3 else scores
    batch, length, width = rows.shape
    summaries: list[list[Any]] = [[] for _ in range(batch)]
    step = max(1, _BLOCK // (batch * width))
    for start in range(0, length, step):
        block = rows[:, start : start + step].float()
        values, ids = block.topk(min(LEADERS, width))
        parts = ids.tolist(), values.tolist(), block.logsumexp(-1).tolist(), block.amin(-1).tolist()
        for summary, row in zip(summaries, zip(*parts)):
            summary.extend(zip(*row))
    if mask is not None and len(mask) == batch and mask.shape[1] >= length:
        # What a model makes of padding is arbitrary, but `generate` reads the last position whatever it holds.
        for row, position in (~mask[:, -length:][:, :-1]).nonzero().tolist():
            summaries[row][position] = None
    return summaries


def _mask(arguments: dict[str, Any]) -> torch.Tensor | None:
    prefix = "decoder_" if arguments.get("decoder_input_ids") is not None else ""
    mask = _matrix(arguments.get(f"{prefix}attention_mask"))
    return None if mask is None else mask != 0


def _matrix(value: Any) -> torch.Tensor | None:
    return value if isinstance(value, torch.Tensor) and value.dim() == 2 else None


def _as_tuple(outputs: Any) -> Any:
    return outputs if isinstance(outputs, (tuple, list)) else (outputs,)


def _sums(items: Any) -> list[float]:
    return [item.sum(dtype=torch.float32).item() for item in items if isinstance(item, torch.Tensor)]


def _checksum(model: Any) -> float:
    """From the first row of each matrix, in no order, since names and order change between releases."""
    matrices = (weight for weight in model.parameters() if weight.dim() == 2 and weight.is_floating_point())
    return sum(weight[:1].float().abs().sum().item() for weight in matrices if not weight.is_meta)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).rpartition(".")[2]
