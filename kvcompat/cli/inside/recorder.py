"""Writing down each model call, as a line of JSON. `kvcompat.cli.recording.RecordedCall` describes the fields.

Each thread of each process appends to its own file as it goes, so nothing is kept in memory, or lost at a hard exit.
"""

from __future__ import annotations

import atexit
import functools
import json
import os
import threading
import time
import traceback
import weakref
from collections import Counter
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch
import transformers

from .calls import around_model_calls, cache_among, stored_pairs
from .generations import Generation
from .hooks import HookRun, hook_arguments
from .seeds import generator_state, load_without_drawing
from .settings import Setting
from .sketches import sketches
from .tracing import Ending, Tracer

LEADERS = 5
_BLOCK = 1 << 22  # logits that are summarised at a time
_DISPLACED = "The program calls sys.settrace, as debuggers and coverage do, which hides its patches. Run it without."


class _Call:
    """One that has not returned yet."""

    def __init__(self) -> None:
        self.mask: torch.Tensor | None = None
        self.fields: dict[str, Any] = {"hooks": []}
        self.is_in_hook = False


class _Thread(threading.local):
    def __init__(self) -> None:
        self.call: _Call | None = None
        self.generations: list[Generation] = []


class Recorder:
    def __init__(self, folder: str) -> None:
        self.thread = _Thread()
        self._folder = folder
        self._weights: weakref.WeakKeyDictionary[Any, float] = weakref.WeakKeyDictionary()
        self._functions: Counter[tuple[str, int, str, bool]] = Counter()  # since the last line was written
        self._tracer = Tracer(self)

    def watch_models(self) -> None:
        around_model_calls(self._observe)
        load_without_drawing(transformers.PreTrainedModel)

    def watch_program(self) -> None:
        """After the bridge is in place, so that `generate` is seen as the program sees it."""
        mixin = transformers.GenerationMixin
        mixin.generate = self._around_generate(mixin.generate)
        atexit.register(self._write_functions)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=lambda: self._functions.clear())
        self._tracer.start()

    def _observe(self, model: Any, arguments: dict[str, Any], call: Callable[[], Any]) -> Any:
        if self.thread.call:
            return call()
        end = self.begin(model, arguments)
        try:
            outputs = call()
        except BaseException as error:
            end(None, type(error).__name__)
            raise
        end(outputs, None)
        return outputs

    def begin(self, model: Any, arguments: dict[str, Any]) -> Ending:
        call = self.thread.call = _Call()
        if self._tracer.is_displaced():
            call.fields["fault"] = _DISPLACED
        self._read(call.fields, self._inputs, model, arguments, call)  # now, since the call may change them
        return functools.partial(self._end, model, lambda outputs: _results(outputs, call.mask))

    def begin_layer(self, layer: Any) -> Ending:
        call = self.thread.call = _Call()
        self._read(call.fields, lambda: {**self._identity(layer), "is_layer": True})
        return functools.partial(self._end, layer, lambda outputs: {"values": _layer_values(outputs)})

    def _end(self, module: Any, results: Callable[[Any], dict[str, Any]], outputs: Any, error: str | None) -> None:
        assert self.thread.call
        fields = self.thread.call.fields
        self._read(fields, lambda: {"error": error} if error else results(outputs))
        self.thread.call = None
        drafting = next((it for it in self.thread.generations if it.drafts), None)
        if drafting is None or "fault" in fields:
            self._write(fields)
        else:
            drafting.hold(fields, module is drafting.model and drafting is self.thread.generations[-1])

    def begin_hook(self, code: CodeType, given: list[tuple[str, Any]]) -> Ending | None:
        """If this function of the user's has been called as a hook is."""
        call, arguments = self.thread.call, hook_arguments(given)
        if call is None or call.is_in_hook or not arguments:
            return None
        call.is_in_hook, run = True, HookRun(code, call.mask)
        self._read(call.fields, run.begin, arguments)

        def end(result: Any, error: str | None) -> None:
            self._read(call.fields, lambda: {"hooks": [*call.fields["hooks"], run.end(result)]})
            call.is_in_hook = False

        return end

    def note_function(self, code: CodeType, is_patch: bool) -> None:
        self._functions[code.co_filename, code.co_firstlineno, code.co_name, is_patch] += 1

    def _around_generate(self, original: Any) -> Any:
        """The last token that `generate` picks is fed to no call, and nor is its choice among beams."""

        @functools.wraps(original)
        def generate(*args: Any, **kwargs: Any) -> Any:
            if self.thread.call:
                return original(*args, **kwargs)
            generation, outputs = Generation(args, kwargs), None
            self.thread.generations.append(generation)
            try:
                return (outputs := original(*args, **kwargs))
            finally:
                self.thread.generations.pop()
                if not any(it.drafts for it in self.thread.generations):  # an assistant's own `generate`
                    ending: dict[str, Any] = {}
                    self._read(ending, lambda: {"lines": generation.lines(outputs)})
                    for fields in ending.get("lines", [ending]):
                        self._write(fields)

        return generate

    def _read(self, fields: dict[str, Any], reader: Callable[..., dict[str, Any] | None], *args: Any) -> None:
        try:
            with torch.no_grad():
                fields.update(reader(*args) or {})
        except Exception:  # the program might catch it, and the gap in the recording would pass for agreement
            fields["fault"] = traceback.format_exc(limit=-1)

    def _write(self, fields: dict[str, Any]) -> None:
        origin = {"release": transformers.__version__, "rank": os.environ.get("RANK"), "time": time.time()}
        self._append(str(threading.get_ident()), {**origin, **fields})
        self._write_functions()

    def _write_functions(self) -> None:
        counts, self._functions = self._functions, Counter()
        if counts and os.path.isdir(self._folder):
            self._append(f"{threading.get_ident()}-functions", [[*key, count] for key, count in counts.copy().items()])

    def _append(self, name: str, line: Any) -> None:
        with open(os.path.join(self._folder, f"{os.getpid()}-{name}.jsonl"), "a") as file:
            file.write(json.dumps(line, separators=(",", ":")) + "\n")

    def _identity(self, module: Any) -> dict[str, Any]:
        if module not in self._weights:
            self._weights[module] = _checksum(module)
        return {
            "model": type(module).__name__,
            "dtype": next((_name(weight.dtype) for weight in module.parameters() if weight.is_floating_point()), None),
            "weights": self._weights[module],
            "generator": generator_state(),
        }

    def _inputs(self, model: Any, arguments: dict[str, Any], call: _Call) -> dict[str, Any]:
        prefix = "decoder_" if arguments.get("decoder_input_ids") is not None else ""
        tokens, mask = _matrix(arguments.get(f"{prefix}input_ids")), _matrix(arguments.get(f"{prefix}attention_mask"))
        pairs = stored_pairs(cache_among(arguments))
        if mask is None and not pairs and not prefix and self.thread.generations:
            mask = self.thread.generations[-1].mask_of(tokens)  # with a static cache, the model's own is 4-D
        mask = call.mask = None if mask is None else mask != 0
        positions = _matrix(arguments.get("position_ids"))
        if positions is not None and mask is not None and mask.shape[1] >= positions.shape[1]:
            positions = positions.where(mask[:, -positions.shape[1] :].to(positions.device), positions.new_tensor(-1))
        return {
            **self._identity(model),
            "window": getattr(model.config, "sliding_window", None),
            "tokens": None if tokens is None or tokens.is_floating_point() else tokens.tolist(),
            "positions": None if positions is None else positions.tolist(),
            "padding": [] if mask is None or mask.all() else (~mask).sum(1).tolist(),
            "given": [keys.shape[-2] for keys, _ in pairs],
            "contents": [_sums(pair) for pair in pairs],
        }


def _layer_values(outputs: Any) -> dict[str, Any]:
    """Later releases return a layer's hidden states without a tuple around them."""
    return sketches(outputs if isinstance(outputs, dict) else _as_tuple(outputs), "output", None)


def _results(outputs: Any, mask: torch.Tensor | None) -> dict[str, Any]:
    fields = outputs if isinstance(outputs, dict) else dict(enumerate(_as_tuple(outputs)))
    numbers = [item for item in fields.values() if isinstance(item, torch.Tensor) and item.is_floating_point()]
    scores = fields.get("logits")
    if not isinstance(scores, torch.Tensor):
        scores = next((item for item in numbers if item.dim() > 1), None)
    pairs = stored_pairs(cache_among(outputs))
    newest = [item[..., -1, :] for item in (pairs[0] if pairs else ()) if isinstance(item, torch.Tensor)]
    others = {name: it for name, it in fields.items() if it is not scores and getattr(it, "ndim", None) != 0}
    return {
        "stored": [keys.shape[-2] for keys, _ in pairs],
        "newest": _sums(newest),
        "computed_in": sorted({_name(item.dtype) for item in numbers + newest}),
        "loss": next((item.item() for item in numbers if item.dim() == 0), None),
        "scores": [] if scores is None else _summaries(scores, mask),
        "values": sketches(others, "output", mask),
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


recorder = Recorder(Setting.RECORD.get())
