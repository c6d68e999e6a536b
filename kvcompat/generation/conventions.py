"""Which release's `generate` a model was written for."""

import inspect
import sys
from functools import cached_property
from types import FunctionType
from typing import Any

from kvcompat import history
from kvcompat.bridge import state
from kvcompat.bridge.families import Family, family_of
from kvcompat.bridge.links import unlinked
from kvcompat.bridge.survey import Survey, survey
from kvcompat.host import generation as host
from kvcompat.host.cache import find_keyword
from kvcompat.host.generation import Era
from kvcompat.host.version import has
from kvcompat.introspection.functions import names_in, parameters_of
from kvcompat.introspection.origin import users_function
from kvcompat.release import OLDEST

PREPARE, UPDATE, REORDER = "prepare_inputs_for_generation", "_update_model_kwargs_for_generation", "_reorder_cache"
_OLD_WORDS = ("past_key_values", "cache_position", "_extract_past_from_model_output")


def own_hook(model: Any, name: str) -> FunctionType | None:
    return users_function(unlinked(model, name))


def words_of(function: FunctionType | None) -> set[str]:
    return {*parameters_of(function), *names_in(function)} if function else set()


def _says_cache(function: FunctionType) -> bool:
    """As a keyword or a key. An attribute of that name proves nothing."""
    return "cache" in {*parameters_of(function), *names_in(function).difference(function.__code__.co_names)}


def era_of(hook: FunctionType | None) -> Era:
    """The host's own, unless the hook shows that it is older."""
    words = words_of(hook)
    if hook is None or words.isdisjoint(_OLD_WORDS) or (_says_cache(hook) and host.ERA is Era.CACHE_KEYWORD):
        return host.ERA
    if "next_sequence_length" in words or ("is_first_iteration" in words and "cache_position" not in words):
        return min(Era.NEXT_LENGTH, host.ERA)
    # Releases 4.38 to 4.41 had cache positions, but still began with None. Their hooks ask for the longest length.
    is_later = "cache_position" in words and "get_max_length" not in words
    return min(Era.CACHE_POSITION if is_later else Era.PAST_LENGTH, host.ERA)


class Conventions:
    def __init__(self, model: Any) -> None:
        self.model = model
        base = getattr(model, "base_model", None)
        self.decoder: Any = base if family_of(base) else getattr(base, "decoder", None)
        self.family: Family | None = None if model.config.is_encoder_decoder else family_of(self.decoder)
        self.prepare, self.update = own_hook(model, PREPARE), own_hook(model, UPDATE)
        self.prepare_words, self.update_words = words_of(self.prepare), words_of(self.update)
        self.prepare_era, self.update_era = era_of(self.prepare), era_of(self.update)
        self.forward = users_function(model.forward)
        self.found = survey(self.family, self.decoder) if self.family else Survey([], [])
        #: Set if the bridge translates the calls inside the model.
        self.release = self.found.release
        self.has_own_attention = not self.found.is_stock or self.found.is_translated or self.found.decoder is not None

    @cached_property
    def parameters(self) -> frozenset[str]:
        return frozenset(inspect.signature(self.model.forward).parameters)

    @cached_property
    def keyword(self) -> str:
        """The name under which the model's forward takes the cache."""
        reads_old_name = self.forward and "past_key_values" in words_of(self.forward) and not _says_cache(self.forward)
        return "past_key_values" if reads_old_name else find_keyword(self.parameters) or host.CACHE_KEYWORD

    @cached_property
    def knows_cache_objects(self) -> bool:
        if self.forward is None or self.family is not None:
            return True
        owners = (type(self.model), type(getattr(self.model, "base_model", None)))
        scopes = [self.forward.__globals__, *(vars(sys.modules.get(cls.__module__, sys)) for cls in owners)]
        return any(name.endswith("Cache") for scope in scopes for name in scope)

    @cached_property
    def is_old(self) -> bool:
        """Whether the host would call the model in a way that its code does not expect."""
        if self.release is not None or min(self.prepare_era, self.update_era) < host.ERA:
            return True
        if "cache_position" in self.prepare_words and has(history.NO_DEFAULT_CACHE):
            return True
        if self.forward is None or find_keyword({self.keyword} & words_of(self.forward)) is None:
            return False
        return (
            self.keyword != host.CACHE_KEYWORD
            or ("cache_position" in parameters_of(self.forward) and not has(history.PASSES_CACHE_POSITION))
            or ("num_logits_to_keep" in parameters_of(self.forward) and not has(history.PASSES_NUM_LOGITS))
            or (has(history.CACHE_FOR_EVERY_MODEL) and not self.knows_cache_objects)
        )

    @property
    def is_stock(self) -> bool:
        return self.forward is None and not self.is_old and not self.has_own_attention

    @cached_property
    def runs_untranslated(self) -> bool:
        """Whether the model, given the host's own cache, needs nothing from the bridge."""
        has_no_hooks = self.prepare is None and self.update is None
        return self.is_stock and has_no_hooks and self.family is not None and not self.family.host_returns_tuples

    @property
    def trims_mask(self) -> bool:
        """Whether the stock hook once cut the mask to what the cache can hold, before it took positions from it."""
        release = self.release or state.written_for(self.model)
        return self.prepare is None and release is not None and release < history.UNTRIMMED_MASK

    @property
    def is_bridged(self) -> bool:
        return state.is_bridged(self.model) or (self.family is not None and state.is_bridged(self.decoder))

    @property
    def starts_with_none(self) -> bool:
        return (self.prepare is not None and self.prepare_era is Era.PAST_LENGTH) or not self.knows_cache_objects

    @property
    def branches_on_tuples(self) -> bool:
        """Whether the model's own preparation got tuples back from the stock forward, and tells them from a Cache."""
        written_for = state.written_for(self.model)
        is_early = self.prepare_era is Era.PAST_LENGTH and host.era_of(written_for or OLDEST) is Era.PAST_LENGTH
        return is_early and "Cache" in self.prepare_words

    @property
    def positions_follow_mask(self) -> bool:
        """Whether a token's keys are the same in whichever column it stands."""
        takes_positions = "position_ids" in self.parameters or bool(self.family and self.family.positions_follow_mask)
        return takes_positions and (self.prepare is None or "cumsum" in self.prepare_words)
