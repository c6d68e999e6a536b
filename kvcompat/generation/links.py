"""The methods through which the host's `generate` reaches a run. Outside one they are the model's own."""

import inspect
from typing import Any

import torch
from transformers import LogitsProcessorList
from transformers.generation import logits_process

from kvcompat.bridge.links import Link
from kvcompat.caches.token_log import PAD
from kvcompat.dating.callers import users_caller
from kvcompat.dating.origin import users_method
from kvcompat.eviction.bounded import BoundedCache
from kvcompat.generation.loop.rows import select_rows
from kvcompat.generation.loop.run import Generation, current_run
from kvcompat.host.cache import Cache
from kvcompat.host.generation import CACHE_KEYWORD, PREPARE, REORDER, UPDATE

_READ_THE_HISTORY = tuple(
    getattr(logits_process, f"{name}LogitsProcessor")
    for name in ("RepetitionPenalty", "NoRepeatNGram", "SequenceBias", "NoBadWords")
)


class RunLink(Link):
    @property
    def target(self) -> Any:
        """Slower than `Link`'s, but right for class and static methods too, as some of these are."""
        cls = type(self.module)
        return self.replaced or inspect.getattr_static(cls, self.attribute).__get__(self.module, cls)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.target)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        run = current_run.get()
        # A logits processor may run the model too.
        if run is None or run.model is not self.module or run.is_in_hook or users_caller():
            return self.outside(*args, **kwargs)
        run.is_in_hook = True  # a wrapper may call a link that it has taken for the model's own method
        try:
            return self.inside(run, *args, **kwargs)
        finally:
            run.is_in_hook = False

    def outside(self, *args: Any, **kwargs: Any) -> Any:
        return self.target(*args, **kwargs)

    def inside(self, run: Generation, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError


class PreparationLink(RunLink):
    attribute = PREPARE

    def inside(self, run: Generation, input_ids: torch.Tensor, **kwargs: Any) -> Any:
        return run.prepare(self.target, input_ids, kwargs)


class UpdateLink(RunLink):
    attribute = UPDATE

    def inside(self, run: Generation, outputs: Any, model_kwargs: Any, **options: Any) -> Any:
        return run.update(self.target, outputs, model_kwargs, options)


class ReorderLink(RunLink):
    attribute = REORDER

    def outside(self, past_key_values: Any, beam_idx: torch.Tensor) -> Any:
        if self.has_target:
            return self.target(past_key_values, beam_idx)
        return select_rows(self.module, past_key_values, beam_idx, len(beam_idx))

    def inside(self, run: Generation, past_key_values: Any, beam_idx: torch.Tensor) -> Any:
        run.cache = select_rows(self.module, past_key_values, beam_idx, len(beam_idx))
        return run.cache


class ReorderDispatchLink(ReorderLink):
    """Where the host has this method, it would reorder any `Cache` by itself, even one that stands for tuples."""

    attribute = "_temporary_reorder_cache"


class DefaultCacheLink(RunLink):
    attribute = "_supports_default_dynamic_cache"

    def inside(self, run: Generation) -> bool:
        return not run.makes_own_cache and self.target()


class _Compileable(Cache):
    is_compileable = True


class CompilationLink(RunLink):
    """The host compiles the steps of a bounded cache where it would compile those of a static one."""

    attribute = "_valid_auto_compile_criteria"

    def inside(self, run: Generation, model_kwargs: Any, generation_config: Any) -> bool:
        cache = run.cache
        if not isinstance(cache, BoundedCache) or users_method(cache, "update") or run.conventions.is_old:
            return self.target(model_kwargs, generation_config)
        static = object.__new__(_Compileable)
        run.compiles_eviction = self.target({**model_kwargs, CACHE_KEYWORD: static}, generation_config)
        return run.compiles_eviction


class ProcessorsLink(RunLink):
    """Penalties apply to the whole conversation, even if the host was given only its last turn."""

    attribute = "_get_logits_processor"

    def inside(self, run: Generation, **kwargs: Any) -> Any:
        run.max_length = kwargs["generation_config"].max_length
        if run.turn is None or run.turn.is_as_given:
            return self.target(**kwargs)
        if kwargs.get("model_kwargs"):
            mask = (run.turn.log.tokens != PAD).long().repeat_interleave(run.request.copies, dim=0)
            kwargs["model_kwargs"] = {**kwargs["model_kwargs"], "attention_mask": mask}

        def over_history(processor: Any) -> Any:
            return lambda input_ids, scores: processor(run.talk.ids(input_ids), scores)

        processors = self.target(**kwargs)
        return LogitsProcessorList(over_history(it) if isinstance(it, _READ_THE_HISTORY) else it for it in processors)


def attach(run: Generation) -> None:
    for link in (PreparationLink, UpdateLink, ProcessorsLink, DefaultCacheLink, ReorderDispatchLink, CompilationLink):
        if hasattr(run.model, link.attribute):
            link.attach(run.model)
    if run.request.beams > 1:
        ReorderLink.attach(run.model)
