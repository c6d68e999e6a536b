"""The model's side of a search: its steps, its cache, and what is reported of them."""

from contextlib import suppress
from dataclasses import dataclass, fields
from typing import Any

import torch
from transformers.generation import utils

from kvcompat.caches.crop import cut
from kvcompat.caches.forms import reported_length
from kvcompat.errors import CompatError
from kvcompat.generation.loop.rows import select_rows
from kvcompat.generation.loop.run import current_run
from kvcompat.history.releases import Release
from kvcompat.host import capabilities
from kvcompat.host import generation as host
from kvcompat.host.cache import find_keyword, given_cache, without_cache

REPORTING = "output_attentions", "output_hidden_states", "output_scores", "output_logits", "return_dict_in_generate"


@dataclass
class Search:
    """What a loop is told, apart from the model's own arguments."""

    release: Release
    processors: Any
    criteria: Any
    pad_token_id: Any
    eos_token_id: Any
    #: Those of `REPORTING` that are on.
    reporting: set[str]
    #: Whether `generate` has called the loop. The user's code calls it in the ways of its own release.
    is_hosts: bool
    synced_gpus: bool = False

    def reports(self, name: str) -> bool:
        return {"return_dict_in_generate", f"output_{name}"} <= self.reporting


class Stepper:
    def __init__(self, model: Any, search: Search, kwargs: dict[str, Any]) -> None:
        self.model, self.search, self.kwargs = model, search, kwargs
        self.is_seq2seq = model.config.is_encoder_decoder
        self.prefix = "decoder_" if self.is_seq2seq else ""
        self.inputs: dict[str, Any] | None = None
        self.reported: dict[str, Any] = {name: () for name in ("scores", "logits") if search.reports(name)}
        for name in filter(search.reports, ("attentions", "hidden_states")):
            self.reported[self.prefix + name] = ()
            if self.is_seq2seq:
                self.reported[f"encoder_{name}"] = kwargs["encoder_outputs"].get(name)
        if self.is_seq2seq and search.reports("attentions"):
            self.reported["cross_attentions"] = ()

    def step(self, ids: torch.Tensor, **flags: bool) -> Any:
        model, reporting = self.model, self.search.reporting
        told = self._new_tokens(ids) if self.search.is_hosts else {}
        flags |= dict.fromkeys(reporting & {"output_attentions", "output_hidden_states"}, True)
        self.inputs = {**model.prepare_inputs_for_generation(ids, **self.kwargs, **told), **flags, "return_dict": True}
        outputs = model(**self.inputs)
        self.kwargs = getattr(model, host.UPDATE)(outputs, self.kwargs, is_encoder_decoder=self.is_seq2seq)
        return outputs

    def _new_tokens(self, ids: torch.Tensor) -> dict[str, Any]:
        """How the host tells a model's preparation which they are."""
        is_first, embeddings = self.inputs is None, None if self.is_seq2seq else self.kwargs.get("inputs_embeds")
        if is_first and capabilities.passes_cache_position:
            columns = torch.arange((ids if embeddings is None else embeddings).shape[1], device=ids.device)
            self.kwargs["cache_position"] = columns[reported_length(given_cache(self.kwargs)) :]
        told: dict[str, Any] = {"is_first_iteration": True} if is_first and capabilities.refuses_tuples else {}
        if capabilities.passes_next_sequence_length and not is_first and self.kwargs.get("use_cache", True):
            told["next_sequence_length"] = 1
        return told

    def goes_on(self, is_done: bool) -> bool:
        """Where weights are spread over processes, one that is done keeps stepping until all are."""
        while self.search.synced_gpus and self.model._has_unfinished_sequences(is_done, True, self.model.device):
            if not is_done:
                return True
            self.model(**self.inputs or {})
        return not is_done

    def choose(self, rows: torch.Tensor, of: int) -> None:
        if (cache := given_cache(self.kwargs)) is None:
            return
        self._hold(select_rows(self.model, cache, rows, of))

    def drop_last(self, seen: int) -> None:
        """A returned cache lacks the last token. One that has evicted keeps it."""
        with suppress(CompatError):
            self._hold(cut(given_cache(self.kwargs), seen - 1, seen))

    def _hold(self, cache: Any) -> None:
        self.kwargs[find_keyword(self.kwargs) or ""] = cache
        if (run := current_run.get()) is not None and run.model is self.model:
            run.cache = cache

    def repeat(self, times: int, of: int) -> None:
        """Each row, of the cache and of all other arguments."""
        expand = self.model._expand_inputs_for_generation
        self.kwargs |= expand(expand_size=times, is_encoder_decoder=self.is_seq2seq, **without_cache(self.kwargs))[1]
        self.choose(torch.arange(of, device=self.model.device).repeat_interleave(times), of)

    def report(self, outputs: Any, rows: Any = None, **own: torch.Tensor) -> None:
        for name in self.reported.keys() - {"encoder_attentions", "encoder_hidden_states"}:
            value = own[name] if name in own else outputs.get(name)
            is_narrowed = rows is not None and name not in own and value is not None
            self.reported[name] += (tuple(layer[rows] for layer in value) if is_narrowed else value,)

    def result(self, kind: str, sequences: torch.Tensor, **more: Any) -> Any:
        if "return_dict_in_generate" not in self.search.reporting:
            return sequences
        cls = getattr(utils, f"{kind}{'EncoderDecoder' if self.is_seq2seq else 'DecoderOnly'}Output")
        values = {"sequences": sequences, host.CACHE_KEYWORD: given_cache(self.kwargs), **self.reported, **more}
        return cls(**{it.name: values[it.name] for it in fields(cls) if it.name in values})
