"""Calling a model's `prepare_inputs_for_generation`, whichever release it was written for."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch

from kvcompat.caches.pairs import PairCache
from kvcompat.dating.functions import accepted
from kvcompat.eviction.bounded import BoundedCache
from kvcompat.generation.conventions import Conventions
from kvcompat.generation.loop.feeder import Inputs, keep_last, tokens_of
from kvcompat.host import generation as host
from kvcompat.host.cache import DynamicCache, find_keyword, given_cache, without_cache
from kvcompat.host.generation import GenerateConvention
from kvcompat.patching import assigned

LOGIT_COUNTS = ("logits_to_keep", "num_logits_to_keep")
_FOR_THE_HOOK_ONLY = ("next_sequence_length", "is_first_iteration")

#: The columns that the step under way is to feed. An old hook that calls the stock one does not pass them on.
wanted_columns: ContextVar[range | None] = ContextVar("wanted_columns", default=None)


class Preparation:
    def __init__(self, conventions: Conventions, hook: Callable[..., Any]) -> None:
        self.conventions, self.hook = conventions, hook
        self.is_users_hook, self.is_old = (
            conventions.prepare is not None,
            conventions.prepare_convention < host.CONVENTION,
        )
        self.keyword = "past_key_values" if self.is_old else host.CACHE_KEYWORD
        #: What a stock hook passes on, and an old forward does not take.
        self.unwanted = {*_FOR_THE_HOOK_ONLY, *(set(LOGIT_COUNTS) - conventions.parameters)}
        if conventions.forward and not self.is_users_hook and not conventions.forward_takes("position_ids"):
            self.unwanted.add("position_ids")
        self.reads_cache_position = "cache_position" in conventions.prepare_words

    def inputs(self, ids: torch.Tensor, kwargs: Inputs, cache: Any, columns: range, is_ordinary: bool) -> Inputs:
        """The model's inputs for just these columns, as far as the hook lets that be.

        In an ordinary step, which is one token after the last step's, the model's own hook has the last word.
        """
        # Stock hooks trim the mask to what a bounded cache can hold, and tuple ones index an empty cache.
        is_hidden = isinstance(cache, BoundedCache) or (type(cache) is DynamicCache and not columns.start)
        if self.is_users_hook or not is_hidden:
            inputs = self._call(ids, kwargs, cache, columns)
            has_restarted = cache is not None and given_cache(inputs) is None
            if not columns.start or has_restarted or (self.is_users_hook and is_ordinary):
                return inputs
            lost_embeddings = kwargs.get("inputs_embeds") is not None and ids.shape[1] < len(columns)
            if tokens_of(inputs).shape[1] >= len(columns) and not lost_embeddings:
                keep_last(inputs, len(columns))
                return inputs
        return self.as_if_fresh(ids, kwargs, cache, columns)

    def as_if_fresh(self, ids: torch.Tensor, kwargs: Inputs, cache: Any, columns: range) -> Inputs:
        """Many hooks take any cache to mean that one token is new. With none, all prepare the whole sequence."""
        inputs = self._call(ids, kwargs, None, range(columns.stop))
        keep_last(inputs, len(columns))
        return {**inputs, self.conventions.keyword: cache}

    def _call(self, ids: torch.Tensor, kwargs: Inputs, cache: Any, columns: range) -> Inputs:
        kwargs = dict(kwargs)
        if cache is not None:
            is_tuple = isinstance(cache, PairCache) and self.conventions.branches_on_tuples
            kwargs[self.keyword] = tuple(cache) if is_tuple else cache
        if "cache_position" in kwargs or self.reads_cache_position:
            kwargs["cache_position"] = torch.arange(columns.start, columns.stop, device=ids.device)
        if host.CONVENTION >= GenerateConvention.NEXT_LENGTH:
            kwargs["next_sequence_length"] = len(columns) if columns.start else None
        with assigned(wanted_columns, columns if self.is_old else None):
            inputs = self.hook(ids, **(accepted(self.hook, kwargs) if self.is_users_hook else kwargs))
        is_named = find_keyword(inputs) or (self.conventions.caller.is_old and self.conventions.family)
        renamed = {self.conventions.keyword: given_cache(inputs)} if is_named else {}
        return {name: value for name, value in without_cache(inputs).items() if name not in self.unwanted} | renamed
